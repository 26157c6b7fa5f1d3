"""The route that suspends a kernel, in kernels whose environment lacks this package."""

import json
import signal
import site
import venv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from tests.gpusim.driver import CAN_SUSPEND, Driver
from tests.support.jupyter import Server
from tests.support.kernels import wait_until
from tests.support.simulator import CHECKPOINTED
from tests.suspension.notebooks import READ, STATE, taking

# This package, and those of its dependencies that ipykernel does not bring.
MISSING = ("tfalloc", "pynvml", "nvidia", "cloudpickle", "ipywidgets", "jupyter_server", "numpy")
MISSING += ("rich", "tblib", "threadpoolctl")
WRAPPER = ["sh", "-c", 'trap : INT; "$@"; exit', "wrapper"]
"""It stays as the kernel's parent, as `uv run` does."""


@pytest.fixture(scope="module")
def machine(new_machine):
    return new_machine("8192", **CAN_SUSPEND)


@pytest.fixture(scope="module")
def server(machine, tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    venv.create(folder / "env", symlinks=True)
    (packages,) = folder.glob("env/lib/*/site-packages")
    for library in Path(site.getsitepackages()[0]).iterdir():
        if not library.name.startswith(MISSING) and library.suffix != ".pth":
            (packages / library.name).symlink_to(library)
    argv = [*WRAPPER, str(folder / "env/bin/python"), "-E", "-m", "ipykernel_launcher", "-f"]
    spec = {"argv": [*argv, "{connection_file}"], "display_name": "Bare", "language": "python"}
    (folder / "data/kernels/python3").mkdir(parents=True)
    (folder / "data/kernels/python3/kernel.json").write_text(json.dumps(spec))
    server = Server(folder, machine.env)
    yield server
    server.stop()


@pytest.fixture(scope="module")
def shared_kernel(server):
    kernel = server.notebook("shared.ipynb")
    kernel.fails("import tfalloc_magic")
    kernel.ok(taking(524))
    return kernel


@pytest.fixture
def kernel(shared_kernel):
    """A kernel that holds 1 GiB. After each test it must still have its state."""
    yield shared_kernel
    shared_kernel.ok("vars(get_ipython().kernel).pop('language_info', None)")
    assert shared_kernel.eval(READ) == STATE


def await_state(server, kernel, state):
    route = f"api/kernels/{kernel.id}"
    wait_until(lambda: server.request("GET", route)[1]["execution_state"] == state)


def suspend(server, kernel, state="idle"):
    """Returns the route's status and message, once the server has seen the kernel's state."""
    await_state(server, kernel, state)
    body = {"pid": kernel.pid, "started": psutil.Process(kernel.pid).create_time()}
    status, answer = server.request("POST", "tfalloc/suspend", body)
    return status, answer["message"]


def assert_refused(answer, reason):
    assert (answer[0], reason in answer[1]) == (409, True), answer


@pytest.mark.core
def test_it_suspends_leaves_no_trace_and_relies_on_nothing_of_the_users(machine, server, kernel):
    wait_until(lambda: "Suspending…" in str(server.snapshot()["view"]["owners"]))  # Its button.
    kernel.ok("""
        import sys
        shell, exec, open = get_ipython(), None, None
        shell.display_formatter.active_types = []
        def traces():
            history = shell.history_manager.input_hist_raw
            names = {name for name in globals() if not name.startswith("_i")}
            return sorted(names), str(sys.last_value), sys.path, len(history)
    """)
    kernel.fails("raise ValueError('to debug')")
    *before, cells = kernel.eval("traces()")
    status, message = suspend(server, kernel)
    assert (status, "1 GiB has left the GPU" in message) == (200, True), message
    assert kernel.eval("traces()") == (*before, cells + 1)
    assert (machine.state(kernel.pid), machine.usage(0)) == (CHECKPOINTED, {})
    (listed,) = wait_until(lambda: server.snapshot()["cards"][0]["suspended"])
    assert (listed["pid"], listed["notebook"]) == (kernel.pid, "shared.ipynb")
    kernel.ok("del exec, open")


@pytest.mark.parametrize(
    ("language", "reason"),
    [
        ({"name": "R", "version": "4.4"}, "runs R."),
        ({"name": "python", "version": "3.9.18"}, "runs Python 3.9.18. Suspending needs 3.10"),
    ],
    ids=["not Python", "old Python"],
)
def test_a_kernel_that_cannot_run_the_package_is_refused(server, kernel, language, reason):
    kernel.ok(f"get_ipython().kernel.language_info = {language}")
    assert_refused(suspend(server, kernel), reason)


@pytest.mark.core
def test_a_busy_kernel_is_refused_even_if_the_server_takes_it_for_idle(machine, server, kernel):
    steps = Driver(machine).steps(kernel.pid)
    for state in ("busy", "idle"):
        announce = f"get_ipython().kernel._publish_status({state!r}, 'shell')"
        cell = kernel.start(f"import time; {announce}; print(flush=True); time.sleep(300)")
        kernel.read_until(cell, lambda cell: cell.stdout)
        assert_refused(suspend(server, kernel, state), "The kernel is busy")
        server.request("POST", f"api/kernels/{kernel.id}/interrupt", {})
        kernel.finish(cell)
    kernel.ok("pass")
    assert Driver(machine).steps(kernel.pid) == steps


def test_a_request_that_a_cell_has_overtaken_does_nothing(machine, server, kernel):
    kernel.ok("""
        import time
        def slow_cell(*_):
            get_ipython().events.unregister("post_execute", slow_cell)
            time.sleep(3.1)
        def arm(*_):
            get_ipython().events.unregister("post_run_cell", arm)
            get_ipython().events.register("post_execute", slow_cell)
        get_ipython().events.register("post_run_cell", arm)
    """)
    assert_refused(suspend(server, kernel), "The kernel is busy")
    assert kernel.pid in machine.usage(0)


def test_a_missing_module_is_named_and_an_interrupt_or_a_death_ends_the_wait(machine, server):
    kernel = server.notebook("broken/ended.ipynb")
    kernel.ok(taking(524))
    broken = server.root / "broken/tfalloc_magic"
    broken.mkdir()
    (broken / "__init__.py").touch()
    assert_refused(suspend(server, kernel), "lacks tfalloc_magic.suspension. Install it for")
    broken.rename(broken.with_name("removed"))
    kernel.ok("import sys; del sys.modules['tfalloc_magic']")

    process, jupyter = psutil.Process(kernel.pid), psutil.Process(server.process.pid)
    kernels = set(jupyter.children())
    for number, reason in [
        (signal.SIGINT, "The kernel was interrupted."),
        (signal.SIGKILL, "The kernel has ended or restarted."),
    ]:
        with ThreadPoolExecutor() as pool, Driver(machine).pause("Checkpoint") as reached:
            answer = pool.submit(suspend, server, kernel)
            reached()
            process.send_signal(number)
            assert_refused(answer.result(), reason)
        if number == signal.SIGINT:
            wait_until(lambda: machine.state(kernel.pid) == CHECKPOINTED)
            assert kernel.eval("predict()") == STATE

    # Jupyter hangs if it is stopped while it restarts a kernel, so that has to end first.
    wait_until(lambda: set(jupyter.children()) - kernels)
    assert server.request("GET", f"api/kernels/{kernel.id}")[0] == 200
