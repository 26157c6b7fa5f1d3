"""Taking turns on one GPU, and never restoring into too little room."""

import json
import subprocess
import sys

import pytest

from tests.gpusim.driver import CUDA_NOT_SUPPORTED, Driver, hold, holder
from tests.support.kernels import WITHOUT_TENSORFLOW, environment, isolated, wait_until
from tests.support.simulator import CHECKPOINTED
from tests.suspension.notebooks import STATE, Notebook, taking

NCCL_SOCKET = (
    "import os, socket; bound = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)\n"
    "bound.bind(f'\\0tmp/nccl-socket-0-{os.getpid():x}')"
)


def reserved(machine):
    """Returns the state and the MiB of each reservation."""
    source = (
        "import json; from tfalloc_magic.gpus import registry\n"
        "print(json.dumps(sorted([r.state, r.size >> 20] for r in registry.read()[1])))"
    )
    return json.loads(
        subprocess.check_output([sys.executable, "-c", source], env=environment(machine.env))
    )


def test_two_notebooks_take_turns_on_demand(new_notebook):
    first = new_notebook("mem=6GB suspend=demand", mib=4096)
    assert not first.suspended
    second = new_notebook("mem=6GB suspend=now", mib=4096)  # It has no `wait`.
    assert first.suspended and second.suspended
    assert reserved(first.machine) == [["suspended", 6144]] * 2
    assert first.eval("predict()") == STATE
    wait_until(
        lambda: reserved(first.machine) == [["held", 6144], ["suspended", 6144], ["yielding", 0]]
    )
    result = second.ok("predict()")
    assert result.value == repr(STATE) and first.suspended
    assert f"pid {first.pid}" in result.stderr and "Resumed in" in result.stderr


@pytest.mark.core
def test_a_wait_names_the_holder_and_can_be_interrupted(new_notebook, driver):
    notebook = new_notebook("suspend=now", mib=4096)
    with holder(notebook.machine, 6000) as other:
        assert notebook.ok("sum(range(9))").value == "36"
        cell = notebook.start("before = 1; predict()", stop_on_error=False)
        notebook.read_until(cell, lambda r: f"pid {other.pid}" in r.stderr)
        notebook.interrupt()
        assert notebook.finish(cell).reply["ename"] == "KeyboardInterrupt"
        wait_until(lambda: [state for state, _ in reserved(notebook.machine)] == ["suspended"])
        notebook.ok("%tfalloc wait=0.3s")
        assert "stays suspended" in notebook.fails("predict()").error
        notebook.ok("%tfalloc wait=1h")
        assert notebook.suspended and "Restore" not in dict(driver.steps(notebook.pid))
        cell = notebook.start("before, predict()")
        notebook.read_until(cell, lambda r: "Waiting" in r.stderr)
    assert notebook.finish(cell).value == repr((1, STATE))


def test_after_a_lost_race_the_kernel_lives_and_says_so(new_notebook, driver, tmp_path):
    notebook = new_notebook("suspend=now", mib=4096)
    notebook.ok("scores = [0.97]")
    with driver.pause("Restore") as reached:
        cell = notebook.start("predict()", stop_on_error=False)
        reached()
        driver.others(0, {1_000_000: 6000})
    assert "GPU state is lost" in notebook.finish(cell).error
    driver.recover()
    assert "Save them" in notebook.fails("predict()").error
    notebook.ok("with open('scores', 'w') as file: print(scores, file=file)")
    assert (tmp_path / "scores").read_text() == "[0.97]\n"
    assert [step for step, _ in driver.steps(notebook.pid)].count("Restore") == 1


def test_too_little_host_memory(new_machine, tmp_path):
    machine = new_machine("90000000", GPUSIM_DRIVER="570")
    with Notebook(machine, tmp_path, WITHOUT_TENSORFLOW) as notebook:
        notebook.take(8 << 20)
        assert "host memory" in notebook.fails("%tfalloc suspend").error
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
    ],
    ids=["old", "MIG", "unified", "refused", "NCCL"],
)
def test_where_it_cannot_work_it_says_why_once(new_machine, tmp_path, cards, version, cell, words):
    machine = new_machine(cards, GPUSIM_DRIVER=version)
    with Notebook(machine, tmp_path, WITHOUT_TENSORFLOW) as notebook:
        said = "".join(notebook.ok(code).stderr for code in ("%tfalloc suspend=now", cell, "1"))
        assert said.count(words) == 1 and "isolate=all idle=" in said
        assert machine.state(notebook.pid) == 0
        assert words in notebook.fails("%tfalloc suspend").error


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
        cell = notebook.start(isolated("pid = 0; predict()", settings), stop_on_error=False)
        notebook.read_until(cell, lambda r: "Waiting" in r.stderr)
    result = notebook.finish(cell)
    assert result.value == repr(STATE) and "Resumed in" in result.stderr
    assert machine.state(pid) == CHECKPOINTED
    assert "Resumed in" in notebook.ok("%tfalloc resume").stderr
    assert machine.usage(0) == {pid: 1524} or machine.state(pid) == CHECKPOINTED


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
