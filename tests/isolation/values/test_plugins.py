"""Frameworks register with the transfer layer, and a fault in one's support costs little."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tfalloc_magic.isolation import values

OURS = "tfalloc_magic.isolation.frameworks.tensorflow"

# A framework of one class, whose plugin relies on private names that it lacks.
TOY = """
from tfalloc_magic.system.private_names import Attribute, Member
from tfalloc_magic.isolation.values import plugins
class Thing: pass
provider = plugins.StateProvider("toy", "toy", Member("toy", "_seed"), print)
reduce = Attribute("Thing", "_id")
plugins.register(plugins.Plugin(lambda cls: cls is Thing, reduce, providers=lambda: [provider]))
"""

GPU_ARRAY = """
import os
def rebuild():
    open(f"built-{os.getpid()}", "w").close()
    return NAME()
class NAME:
    shape, is_cuda = (2, 3), True
    def __reduce__(self): return rebuild, ()
"""


def run(nb, setup, cell):
    """Runs `setup` in a worker, then a cell. Returns the notices and what the worker printed."""
    nb.isolated("pass", park=False)
    nb.worker.run(f"import io, sys; sys.stderr = io.StringIO()\n{setup}")
    notices = nb.isolated(cell, keep=True, park=False).notices
    nb.worker.call("send_outputs", "send_final", None)
    notices += nb.kernel.call("receive", payload=nb.worker.payload)
    return notices, nb.worker.run("print(sys.stderr.getvalue())")


def test_the_transfer_layer_names_no_framework():
    names = re.compile(r"tensorflow|keras|torch|\bjax|cupy|\bTF_|\btf\.", re.IGNORECASE)
    for path in Path(values.__file__).parent.rglob("*.py"):
        lines = path.read_text().replace("tf_isolated", "").splitlines()
        assert not [line for line in lines if names.search(line)], path


def test_registering_twice_is_harmless_and_imports_nothing_heavy():
    source = (
        "import sys; from tfalloc_magic.isolation.frameworks import lifecycle as support\n"
        "support.register(); support.prepare_kernel()\n"
        "heavy = {'numpy', 'cloudpickle', 'tensorflow', 'tfalloc_magic.isolation.values.encoder'}\n"
        "print(len(support.plugins.PLUGINS), heavy & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", source], text=True) == "4 set()\n"


def test_an_array_of_cupy_is_built_only_in_workers(nb, tmp_path):
    (tmp_path / "cupy.py").write_text(GPU_ARRAY.replace("NAME", "ndarray"))
    nb.quiet("import cupy; array = cupy.ndarray()")
    assert nb.eval("repr(array)").startswith("<parked ndarray (2, 3), ")
    assert not list(tmp_path.glob("built-*"))
    assert nb.quiet("print(array.is_cuda)") == "True\n"


def test_a_missing_private_name_costs_one_value_or_one_kind_of_state(nb, tmp_path):
    (tmp_path / "toy.py").write_text(TOY)
    notices, said = run(nb, "import toy", "thing, x = toy.Thing(), 1; __import__('os').chdir('/')")
    gone = "is missing or has changed in the installed version."
    assert notices == [f"thing (Thing) did not come back: Thing._id {gone}"]
    assert f"The state of toy does not pass between workers: toy._seed {gone}" in said
    assert nb.eval("(x, __import__('os').getcwd())") == (1, "/")


def test_a_missing_alias_in_tensorflow_costs_no_ordinary_value(tf_nb):
    home = "tensorflow.python.eager.polymorphic_function.polymorphic_function"
    tf_nb.run("class Box: pass")
    notices, _ = run(tf_nb, f"del sys.modules['{home}'].Function", "box = Box(); box.size = 3")
    assert tf_nb.eval("box.size") == 3
    assert not [notice for notice in notices if "did not come back" in notice]


@pytest.mark.parametrize(
    ("module", "told"),
    [
        ("objects", "v (ResourceVariable) did not come back: the support for"),
        ("functions", "tf.function methods will be traced again"),
        ("registrations", "registered classes and functions are not transferred"),
        ("state", "seeds and options are not transferred"),
    ],
)
def test_support_that_cannot_be_imported_costs_no_ordinary_value(tf_nb, module, told):
    tf_nb.run("class Box: pass")
    setup = f"vars(sys.modules['{OURS}']).pop('{module}')\nsys.modules['{OURS}.{module}'] = None"
    notices, said = run(tf_nb, setup, "box = Box(); box.size = 3; v = tf.Variable(1)")
    assert tf_nb.eval("box.size") == 3
    assert (str(notices) + said).count(told) == 1
