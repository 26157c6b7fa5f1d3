"""Workers with another TensorFlow: python= and path=."""

import importlib.util
import os
import subprocess
import sys
import venv

import pytest

from tests.support.kernels import HIDDEN_TENSORFLOW, isolated
from tests.support.needs import other_python

VERSIONS = "import sys, tensorflow as tf\nprint(sys.version_info[:2], tf.__version__)"
INSTALLED_VERSIONS = (
    "import sys, importlib.metadata as m\nprint(sys.version_info[:2], m.version('tensorflow'))"
)


@pytest.fixture(scope="module")
def other():
    return other_python()


def test_one_notebook_uses_two_tensorflows(kernel, other):
    expected = subprocess.check_output([other, "-c", INSTALLED_VERSIONS], text=True)
    folder = os.path.dirname(os.path.dirname(other))
    assert kernel.isolated(VERSIONS).stdout != expected
    assert kernel.isolated(VERSIONS, f"python={folder}").stdout == expected


def test_data_and_code_cross_python_versions(kernel, other):
    kernel.ok("""
        import numpy as np
        data, scale, log = np.arange(100_000.0), 3, []
        def scaled(x): return x * scale
        class Box:
            def __init__(self, value): self.value = value
    """)
    kernel.isolated(
        """
        import tensorflow as tf
        box, t = Box(float(scaled(data)[-1])), tf.constant([1, 2]) * 2
        log.append(data[:2] + 1)
        def made_there(x): return x + scale
        """,
        f"python={other}",
    )
    assert kernel.eval("(isinstance(box, Box), box.value, made_there(1))") == (True, 299_997, 4)
    assert kernel.eval("(t.numpy().tolist(), log[0].tolist())") == ([2, 4], [1, 2])
    assert kernel.isolated("int(tf.reduce_sum(t))").value == "6"


def test_a_function_runs_in_the_other_environment(kernel, other):
    kernel.ok(f"""
        from tfalloc_magic import isolated
        @isolated(python={other!r})
        def whose():
            import sys
            return sys.executable
    """)
    assert kernel.eval("whose()") == other


def test_what_is_missing_is_named_with_its_command(bare_kernel, tmp_path):
    venv.create(tmp_path / "my env", symlinks=True)
    error = bare_kernel.fails(isolated("pass", f'python="{tmp_path}/my env"')).error
    assert f"'{tmp_path}/my env/bin/python' -m pip install cloudpickle tblib" in error


def test_a_program_that_is_not_python(bare_kernel):
    assert "could not start" in bare_kernel.fails(isolated("pass", "python=/bin/false")).error


def test_the_package_need_not_be_installed_there(bare_kernel, tmp_path):
    """This environment has our libraries, through a path file that does not chain to ours."""
    venv.create(tmp_path, symlinks=True)
    (site,) = tmp_path.glob("lib/*/site-packages")
    libraries = [str(HIDDEN_TENSORFLOW), *(p for p in sys.path if "site-packages" in p)]
    (site / "libraries.pth").write_text("\n".join(libraries))
    bare_kernel.ok("import os; path = os.environ.pop('PYTHONPATH')")
    try:
        assert bare_kernel.isolated("import sys; sys.prefix", f"python={tmp_path}").value == repr(
            str(tmp_path)
        )
    finally:
        bare_kernel.ok("os.environ['PYTHONPATH'] = path")


def test_a_sites_own_install(bare_kernel, tmp_path):
    (tmp_path / "tensorflow").symlink_to(
        importlib.util.find_spec("tensorflow").submodule_search_locations[0]
    )
    result = bare_kernel.isolated(
        "import tensorflow as tf\nprint(tf.__file__, int(tf.add(1, 2)))", f"path={tmp_path}"
    )
    assert result.stdout == f"{tmp_path}/tensorflow/__init__.py 3\n"


def test_a_tensorflow_that_will_not_import(bare_kernel, tmp_path):
    (tmp_path / "tensorflow").mkdir()
    (tmp_path / "tensorflow" / "__init__.py").write_text("raise ImportError('libfoo is missing')")
    assert bare_kernel.isolated("1 + 1", f"path={tmp_path}").value == "2"
    assert (
        "libfoo is missing"
        in bare_kernel.fails(isolated("import tensorflow", f"path={tmp_path}")).error
    )
