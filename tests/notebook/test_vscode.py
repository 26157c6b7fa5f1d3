"""VS Code runs code of its own in requests that are not silent, and has no Jupyter server."""

import pytest

from tests.gpusim.driver import CAN_SUSPEND
from tests.support.kernels import CPU_ONLY, WITHOUT_TENSORFLOW, wait_until
from tests.support.probe import Probe
from tests.support.processes import alive
from tests.suspension.notebooks import STATE, Notebook

PID = "print(__import__('os').getpid())"
VIEWER = """
def view():
    for _ in range(2):
        try: predict()
        except Exception as error: seen.append(type(error).__name__)
seen = []
view()
if hasattr(__import__("sys"), "monitoring"):  # Before 3.12, only the request's thread is watched.
    (thread := __import__("threading").Thread(target=view)).start(); thread.join()
print(set(seen), len(seen) % 2)
"""


@pytest.fixture(scope="module")
def machine(new_machine):
    return new_machine("8192", **CAN_SUSPEND)


@pytest.fixture(scope="module")
def notebook(machine, tmp_path_factory):
    with Notebook(machine, tmp_path_factory.mktemp("notebook"), WITHOUT_TENSORFLOW) as notebook:
        yield notebook


def hidden(kernel, code):
    return kernel.finish(kernel.start(code, silent=False, store_history=False))


def test_the_monitor_names_the_notebook_and_its_workers(notebook, machine):
    hidden(notebook, "__vsc_ipynb_file__ = '/home/ada/ré sumé.ipynb'")
    assert "sumé" in notebook.isolated("print(__vsc_ipynb_file__)", "keep gpu=none").stdout
    with Probe(machine.env) as probe:
        named = {p.role: p.notebook for p in probe.snapshot().host.processes}
    assert named["kernel"] == named["kept"] == "/home/ada/ré sumé.ipynb"
    notebook.reset()


def test_hidden_requests_neither_keep_nor_start_a_worker(notebook):
    notebook.ok("%tfalloc isolate=all idle=1s gpu=none")
    worker = int(notebook.ok(f"squares = (n * n for n in range(3)); x = 1; {PID}").stdout)
    outputs = []

    def asks_and_finds_it_gone():
        outputs.append(hidden(notebook, PID).text.strip())
        return not alive(worker)

    wait_until(asks_and_finds_it_gone)
    wait_until(lambda: hidden(notebook, "print(globals().get('x'))").text.strip() == "1")
    assert set(outputs) == {str(notebook.pid)}
    assert "squares" in notebook.ok("pass").stderr, "the notice went to a hidden request"
    notebook.reset()


def test_voilas_cells_are_not_hidden_though_they_stay_out_of_the_history(notebook):
    notebook.ok("import os; os.environ['SERVER_SOFTWARE'] = 'voila/0.5'")
    notebook.ok("%tfalloc isolate=all gpu=none")
    assert int(hidden(notebook, PID).stdout) != notebook.pid
    notebook.ok("%tfalloc reset")
    notebook.ok("del os.environ['SERVER_SOFTWARE']")


def test_hidden_requests_neither_delay_a_suspension_nor_end_it(notebook):
    notebook.ok("%tfalloc suspend=1s")
    notebook.take(1024)
    wait_until(lambda: hidden(notebook, "1") and notebook.suspended)
    assert hidden(notebook, VIEWER).stdout == "{'SuspendError'} 0\n"
    assert notebook.suspended
    assert notebook.eval("predict()") == STATE


@pytest.mark.core
def test_its_first_requests_start_no_worker_under_an_administrators_defaults(new_kernel, tmp_path):
    (tmp_path / "profile_default").mkdir()
    (tmp_path / "profile_default" / "ipython_kernel_config.py").write_text(
        "c.InteractiveShellApp.extensions.append('tfalloc_magic')\n"
        "c.InteractiveShellApp.exec_lines = ['early = 1']"  # This runs before any request.
    )
    defaults = {"IPYTHONDIR": tmp_path, "TFALLOC_DEFAULTS": "isolate=all suspend=10m"}
    kernel = new_kernel(env=CPU_ONLY | WITHOUT_TENSORFLOW | defaults, load=False)
    assert int(hidden(kernel, PID).stdout) == kernel.pid
    assert int(kernel.ok(f"early; {PID}").stdout) != kernel.pid
