"""Taking turns on one GPU, and never restoring into too little room."""

import pytest

from tests.gpusim.driver import CUDA_NOT_SUPPORTED, Driver, hold, holder
from tests.support.kernels import WITHOUT_TENSORFLOW, isolated, wait_until
from tests.support.processes import alive
from tests.support.simulator import CHECKPOINTED, RUNNING
from tests.suspension.notebooks import STATE, Notebook, posted, taking

NCCL_SOCKET = (
    "import os, socket; bound = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)\n"
    "bound.bind(f'\\0tmp/nccl-socket-0-{os.getpid():x}')"
)
JVM = "import mmap; jvm = open('libjvm.so', 'w+'); jvm.truncate(1); m = mmap.mmap(jvm.fileno(), 1)"


def reserved(machine):
    """Returns the state and the MiB of each reservation."""
    return posted(machine, "Reservation", "[e.state, e.size >> 20]")


def test_two_notebooks_take_turns_on_demand(new_notebook):
    first = new_notebook("mem=6GB suspend=demand", mib=4096)
    assert not first.suspended
    second = new_notebook("mem=6GB suspend=now", mib=4096)  # It has no `wait`.
    assert first.suspended and second.suspended
    assert reserved(first.machine) == [["suspended", 6144]] * 2
    assert first.eval("predict()") == STATE
    wait_until(
        lambda: (
            reserved(first.machine) == [["granted", 6144], ["suspended", 6144], ["yielding", 4596]]
        )
    )
    result = second.ok("predict()")
    assert result.value == repr(STATE) and first.suspended
    assert f"pid {first.pid}" in result.text and "Resumed in" in result.text


@pytest.mark.core
def test_a_wait_names_the_holder_and_can_be_interrupted(new_notebook, driver):
    notebook = new_notebook("suspend=now", mib=4096)
    with holder(notebook.machine, 6000) as other:
        assert notebook.ok("sum(range(9))").value == "36"
        cell = notebook.start("before = 1; predict()")
        notebook.read_until(cell, lambda r: f"pid {other.pid}" in r.text)
        notebook.interrupt()
        assert notebook.finish(cell).reply["ename"] == "KeyboardInterrupt"
        wait_until(lambda: [state for state, _ in reserved(notebook.machine)] == ["suspended"])
        notebook.ok("%tfalloc wait=0.3s")
        assert "stays suspended" in notebook.fails("predict()").error
        notebook.ok("%tfalloc wait=1h")
        assert notebook.suspended and "Restore" not in dict(driver.steps(notebook.pid))
        cell = notebook.start("before, predict()")
        notebook.read_until(cell, lambda r: "Waiting" in r.text)
    assert notebook.finish(cell).value == repr((1, STATE))


def test_too_little_host_memory(new_machine, tmp_path):
    machine = new_machine("90000000", GPUSIM_DRIVER="570")
    with Notebook(machine, tmp_path, WITHOUT_TENSORFLOW) as notebook:
        notebook.take(8 << 20)
        assert "host memory" in notebook.ok("%tfalloc suspend").stdout
        assert Driver(machine).steps(notebook.pid) == []
        assert notebook.eval("predict()") == STATE


@pytest.mark.parametrize(
    ("cards", "version", "cell", "words"),
    [
        ("8192", "555", hold(100), "needs driver 570"),
        ("8192:A100/2048", "570", hold(100), "MIG"),
        ("8192", "570", "%tfalloc unified=on frac=1\n" + hold(100), "unified memory"),
        ("8192", "570", hold(100, managed=True), f"error {CUDA_NOT_SUPPORTED}"),
        ("8192", "570", f"{hold(100)}\n{NCCL_SOCKET}", "NCCL"),
        ("8192", "570", f"{hold(100)}\n{JVM}", "a JVM"),
    ],
    ids=["old", "MIG", "unified", "refused", "NCCL", "JVM"],
)
def test_where_it_cannot_work_it_says_why_once(new_machine, tmp_path, cards, version, cell, words):
    machine = new_machine(cards, GPUSIM_DRIVER=version)
    with Notebook(machine, tmp_path, WITHOUT_TENSORFLOW) as notebook:
        said = "".join(notebook.ok(code).stderr for code in ("%tfalloc suspend=now", cell, "1"))
        assert said.count(words) == 1 and "still holds" in said
        assert machine.state(notebook.pid) == 0
        assert words in notebook.ok("%tfalloc suspend").stdout


def test_with_no_gpu_the_setting_does_nothing(bare_kernel):
    results = [bare_kernel.ok("%tfalloc suspend=now"), bare_kernel.isolated("1 + 1", "keep")]
    assert results[1].value == "2" and "suspend" not in results[0].stderr + results[1].stderr


def test_a_kept_worker_ends_its_cell_off_the_gpu_and_starts_the_next_warm(new_notebook):
    notebook, settings = new_notebook(mib=0), "keep suspend=now mem=4GB out=pid"
    machine = notebook.machine
    notebook.isolated(taking(1024) + "pid = __import__('os').getpid()", settings)
    pid = notebook.eval("pid")
    assert machine.state(pid) == CHECKPOINTED and machine.usage(0) == {}
    assert reserved(machine) == [["suspended", 4096]]
    with holder(machine, 6000):
        cell = notebook.start(isolated("pid = 0; predict()", settings))
        notebook.read_until(cell, lambda r: "Waiting" in r.text)
    result = notebook.finish(cell)
    assert result.value == repr(STATE) and "Resumed in" in result.text
    assert machine.state(pid) == CHECKPOINTED
    notebook.ok("%tfalloc suspend=off")
    assert "Resumed in" in notebook.ok("%tfalloc resume").text
    wait_until(lambda: machine.state(pid) == RUNNING)
    assert machine.usage(0) == {pid: 1524}
    assert reserved(machine) == [["granted", 4096]]


def test_a_whole_notebook_in_a_worker(new_notebook):
    notebook = new_notebook("isolate=all suspend=0.1s")
    machine, pid = notebook.machine, notebook.eval("__import__('os').getpid()")
    wait_until(lambda: machine.state(pid) == CHECKPOINTED)
    assert notebook.ok("1 + 1").stderr == "" and machine.state(pid) == CHECKPOINTED
    notebook.ok("%tfalloc suspend=off")
    assert notebook.eval("predict()") == STATE
    assert "has left the GPU" in notebook.ok("%tfalloc suspend").stdout
    assert machine.state(pid) == CHECKPOINTED
    notebook.ok("x = [1]")
    notebook.ok("%tfalloc isolate=off")
    assert notebook.eval("x") == [1] and reserved(machine) == []


def test_wait_counts_without_the_setting_suspend(new_notebook):
    notebook = new_notebook("wait=0.3s", mib=4096)
    notebook.ok("%tfalloc suspend")
    with holder(notebook.machine, 6000):
        assert "Waited 0.3 s" in notebook.fails("predict()").error
    assert notebook.eval("predict()") == STATE


def test_on_an_old_driver_the_share_is_given_up_and_queued_for_again(new_notebook, driver):
    driver.version(555)
    first = new_notebook("mem=6GB suspend=demand", mib=512)
    wait_until(lambda: "trims" in posted(first.machine, "Note", "e.kind"))
    second = new_notebook("mem=6GB", mib=512)
    assert "trimmed" in posted(first.machine, "Note", "e.kind")
    assert first.ok("1 + 1").value == "2"
    cell = first.start("predict()")
    first.read_until(cell, lambda r: f"pid {second.pid}" in r.text)
    second.close()
    assert first.finish(cell).value == repr(STATE)
    assert ["granted", 6144] in reserved(first.machine) and driver.steps(first.pid) == []


def test_under_mps_it_is_only_trimmed(new_notebook, driver):
    driver.mps_server(1_000_000)
    assert "under MPS" in new_notebook().ok("%tfalloc suspend").stdout


def test_a_trial_finds_a_driver_that_cannot_restore_and_is_remembered(
    new_notebook, driver, tmp_path
):
    driver.refuse("Restore", 304)
    for _ in range(2):
        notebook = new_notebook(env={"XDG_CACHE_HOME": tmp_path / "cache"})
        said = notebook.ok("%tfalloc suspend").stdout
        assert "still holds 1.5 GiB" in said and "Restore failed with error 304" in said
        assert driver.steps(notebook.pid) == [] and notebook.eval("predict()") == STATE
    assert (notebook.machine.ledger / "calls").read_text().count("Restore") == 1


def test_a_program_that_a_cell_started_is_named(new_notebook):
    notebook, source = new_notebook(), f"{hold(2000)}; print(flush=True); input()"
    notebook.ok(f"""
        import subprocess, sys
        child = subprocess.Popen([sys.executable, "-c", {source!r}], stdin=-1, stdout=-1)
        child.stdout.readline()
    """)
    said = notebook.ok("%tfalloc suspend").stdout
    assert f"pid {notebook.eval('child.pid')}" in said and "still holds 2.4 GiB" in said
    assert notebook.suspended


def test_a_kernel_does_not_wait_for_its_own_worker(new_notebook):
    notebook = new_notebook("frac=0.6 suspend=2m")
    notebook.ok("""
        class Weights:  # Like a tensor, it is read from the GPU to be sent.
            def __reduce__(self): return bytes, (predict(),)
        weights = Weights()
        %tfalloc suspend
    """)
    assert notebook.isolated("print(weights)", timeout=30).stdout == f"{STATE}\n"


def test_a_release_that_finds_the_gpu_taken_leaves_the_worker_whole(new_notebook):
    notebook = new_notebook("isolate=all suspend=now", mib=4096)
    machine, pid = notebook.machine, notebook.eval("(x := 5) and __import__('os').getpid()")
    with holder(machine, 6000):
        notebook.ok("%tfalloc idle=0.1s")
        wait_until(lambda: "room on the GPU" in posted(machine, "Label", "e.waiting_for"))
        assert notebook.eval("x") == 5
        cell = notebook.start("%tfalloc release")
        notebook.read_until(cell, lambda r: "Waiting" in r.text)
        notebook.interrupt()
        assert "are whole" in notebook.finish(cell).error
        assert machine.state(pid) == CHECKPOINTED
    wait_until(lambda: not alive(pid))
    assert notebook.eval("x") == 5


def test_a_kept_worker_with_no_idle_is_suspended_and_not_released(new_notebook):
    notebook = new_notebook(mib=0)
    notebook.ok("from tfalloc_magic.isolation.cells import session; session.DEFAULT_IDLE = 0.2")
    notebook.ok("%tfalloc isolate=all mem=4GB")
    notebook.ok(taking(1024) + "squares = (n * n for n in range(1, 3))")
    pid = notebook.eval("__import__('os').getpid()")
    wait_until(lambda: notebook.machine.state(pid) == CHECKPOINTED)
    assert notebook.eval("(next(squares), predict())") == (1, STATE)


def test_a_kernels_idle_worker_gives_way_if_the_two_do_not_fit(new_notebook):
    notebook = new_notebook("mem=6GB suspend=demand wait=30s", mib=4096)
    notebook.ok("%tfalloc suspend")
    notebook.isolated(f"{hold(4096)}; pid = __import__('os').getpid()", "keep out=pid")
    result = notebook.ok("predict()")
    assert result.value == repr(STATE) and "a worker of this process" in result.text
    assert notebook.machine.state(notebook.eval("pid")) == CHECKPOINTED
    assert ["granted", 6144] in reserved(notebook.machine)
