"""A worker is forked from an old template, yet must find the kernel's present surroundings."""

from tests.support.kernels import CPU_ONLY, ROOT, WITHOUT_TENSORFLOW, isolated, wait_until
from tests.support.processes import alive, helpers


def test_the_folder_the_environment_and_the_path_are_current(kernel, tmp_path):
    kernel.isolated("pass")
    (tmp_path / "late_module.py").write_text("answer = 42")
    before = kernel.eval("__import__('os').getcwd()")
    kernel.ok(f"import os\nos.chdir({str(tmp_path)!r}); os.environ['LATE'] = 'yes'; os.umask(0o27)")
    try:
        result = kernel.isolated("""
            import late_module
            print(os.getcwd(), os.environ["LATE"], late_module.answer, oct(os.umask(0)))
        """)
    finally:
        kernel.ok(f"os.chdir({before!r}); os.umask(0o22); del os.environ['LATE']")
    assert result.stdout == f"{tmp_path} yes 42 0o27\n"


def test_workers_do_not_repeat_random_numbers(kernel):
    code = "import numpy, random\nprint(numpy.random.rand(), random.random())"
    numbers = [word for _ in range(3) for word in kernel.isolated(code).stdout.split()]
    assert len(set(numbers)) == 6


def test_a_kernel_that_has_used_tensorflow_can_still_isolate(new_kernel):
    kernel = new_kernel(env=CPU_ONLY)
    kernel.ok("""
        import numpy as np, tensorflow as tf
        model = tf.keras.Sequential([tf.keras.Input((2,)), tf.keras.layers.Dense(1)])
        here = model.predict(np.ones((1, 2)))
    """)
    kernel.isolated("there = model.predict(np.ones((1, 2)))")
    assert kernel.eval("bool((here == there).all())")


def test_a_variable_that_tensorflow_reads_at_import(new_kernel):
    kernel = new_kernel(env=CPU_ONLY | WITHOUT_TENSORFLOW)
    late = kernel.isolated("import os; os.environ['OMP_NUM_THREADS'] = '7'")
    assert "OMP_NUM_THREADS" in late.stderr and "next worker" in late.stderr
    result = kernel.isolated(
        "print(b'OMP_NUM_THREADS=7' in open('/proc/self/environ', 'rb').read())"
    )
    assert result.stdout == "True\n"
    assert "gpu=" in kernel.isolated("os.environ['CUDA_VISIBLE_DEVICES'] = '1'").stderr


def test_only_loglevel_quietens_the_python_logger(new_kernel):
    kernel = new_kernel(env={**CPU_ONLY, "TF_CPP_MIN_LOG_LEVEL": "2"})
    code = "import tensorflow as tf\ntf.get_logger().warning('mind this')"
    assert "mind this" not in kernel.isolated(code, "loglevel=error").text
    assert "mind this" in kernel.isolated(code).text


def test_a_killed_spare_costs_nothing(bare_kernel):
    bare_kernel.isolated("pass")
    (spare,) = wait_until(lambda: helpers(bare_kernel.pid).workers)
    spare.kill()
    assert bare_kernel.isolated("1 + 1").value == "2"


def test_a_killed_template_takes_its_worker_and_returns(bare_kernel):
    cell = bare_kernel.start(
        isolated(
            "import subprocess\nprint((p := subprocess.Popen(['sleep', '300'])).pid); p.wait()"
        )
    )
    grandchild = int(bare_kernel.read_until(cell, lambda r: r.stdout).stdout)
    helpers(bare_kernel.pid).templates[0].kill()
    assert "template" in bare_kernel.finish(cell).error
    assert not alive(grandchild)
    assert bare_kernel.isolated("1 + 1").value == "2"


def test_an_idle_template_exits_and_returns_on_demand(new_kernel):
    kernel = new_kernel(env={**WITHOUT_TENSORFLOW, "_TFALLOC_TEMPLATE_IDLE": "1"})
    assert kernel.isolated("import time; time.sleep(1.5); 1").value == "1"
    wait_until(lambda: not helpers(kernel.pid).all)
    assert kernel.isolated("2").value == "2"


def test_a_framework_that_fails_half_way_gives_its_own_error(new_kernel, tmp_path):
    # As with a misspelt KERAS_BACKEND: native code has loaded by then, and cannot load twice.
    package = tmp_path / "site" / "tensorflow"
    package.mkdir(parents=True)
    (package / "native.py").write_text(
        "import os, sys\nif hasattr(sys, 'loaded'): os.abort()\nsys.loaded = True"
    )
    (package / "__init__.py").write_text(
        "from . import native\ndel __import__('sys').modules['tensorflow.native']\n"
        "from . import other\nraise ValueError('Unsupported backend')"
    )
    (package / "other.py").touch()
    kernel = new_kernel(env={**CPU_ONLY, "PYTHONPATH": f"{package.parent}:{ROOT}"})
    for _ in range(2):
        assert kernel.fails(isolated("import tensorflow")).reply["evalue"] == "Unsupported backend"
    assert kernel.isolated("1 + 1").value == "2"


def test_a_new_template_starts_from_a_deleted_folder(new_kernel):
    kernel = new_kernel(env=CPU_ONLY | WITHOUT_TENSORFLOW)
    kernel.ok("import os\nos.mkdir('gone'); os.chdir('gone'); os.rmdir('../gone')")
    assert kernel.isolated("print(os.listdir())", "threads=3").stdout == "[]\n"
