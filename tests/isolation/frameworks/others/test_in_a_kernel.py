"""Templates and the doctor, in an environment that has other frameworks and no TensorFlow."""

from tests.support.kernels import CPU_ONLY, WITHOUT_TENSORFLOW
from tests.support.needs import frameworks_python
from tests.support.scripts import command

LOADED = "import sys; print(*[m for m in ('to' + 'rch', 'ja' + 'x') if m in sys.modules])"


def test_the_template_imports_what_the_notebook_uses(new_kernel, new_machine, tmp_path):
    kernel = new_kernel(env=new_machine().env, python=frameworks_python())
    kernel.ok("%tfalloc mem=2GB cap=all")
    assert kernel.isolated(LOADED).stdout == "\n"
    (tmp_path / "helper.py").write_text("import jax")
    assert kernel.isolated("__import__('helper'); None").stderr == ""
    assert kernel.isolated(LOADED).stdout == "jax\n"
    draw = "import torch; print(torch.rand(1).item())"
    first = kernel.isolated(f"{LOADED}\n{draw}")
    assert first.stdout.startswith("torch jax\n") and first.stderr == ""
    assert first.stdout.split()[-1] != kernel.isolated(draw).stdout.strip()
    late = kernel.isolated("import os; name = 'JAX_ENABLE_X64'; os.environ[name] = '1'").stderr
    assert "JAX was already imported when this cell set JAX_ENABLE_X64" in late


def test_a_cell_chooses_the_backend_of_keras(new_kernel):
    kernel = new_kernel(env=CPU_ONLY, python=frameworks_python())
    kernel.ok("%tfalloc isolate=all")
    kernel.ok("import os; before = 1")
    cell = kernel.ok("""
        os.environ["KERAS_BACKEND"] = "jax"
        print("keras" in __import__("sys").modules)
        import keras
        print(keras.backend.backend(), keras.ops.ones(2).sum() + before)
    """)
    assert (cell.stdout, cell.stderr) == ("True\njax 3.0\n", "")
    kernel.ok("%tfalloc isolate=off")
    kernel.ok("%tfalloc release")
    assert kernel.eval("os.environ['KERAS_BACKEND']") == "jax"


def test_a_template_whose_import_starts_cuda_is_replaced(new_kernel, new_machine, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/cupy.py").write_text(
        "import ctypes; status = ctypes.CDLL('libcuda.so.1').cuInit(0)"
    )
    path = f"{tmp_path}/site:{WITHOUT_TENSORFLOW['PYTHONPATH']}"
    kernel = new_kernel(env=new_machine().env | {"PYTHONPATH": path})
    cell = "import ctypes, cupy; print(cupy.status, ctypes.CDLL('libcuda.so.1').cuInit(0))"
    assert [kernel.isolated(cell).stdout for _ in range(2)] == ["0 0\n"] * 2


def test_the_doctor_checks_each_framework(new_machine):
    env = new_machine(KERAS_BACKEND="pytorch").env
    report = command("doctor", f"python={frameworks_python()}", env=env, status=1).stdout
    assert "ok       TensorFlow is not installed" in report
    assert "ok       PyTorch 2." in report and "ok       JAX 0." in report
    assert "CPU-only build of JAX" in report and "'jax[cuda12]'" in report
    assert "Keras does not import" in report and "Set KERAS_BACKEND" in report
