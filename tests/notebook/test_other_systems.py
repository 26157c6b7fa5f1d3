"""A notebook, the command and the server on an emulated macOS or Windows."""

import json
from pathlib import Path

import pytest

from tests.notebook.emulation import environment_for
from tests.support import scripts
from tests.support.jupyter import Server
from tests.support.kernels import Kernel, wait_until
from tests.support.processes import alive

LIMITS = "need Linux"


@pytest.fixture(scope="module")
def windows(new_machine, tmp_path_factory):
    """The variables of a Windows machine with an NVIDIA GPU. It lacks all that macOS lacks."""
    folder, variables = tmp_path_factory.mktemp("windows"), new_machine("8192:RTX").env
    libraries = variables["LD_LIBRARY_PATH"]
    (folder / "nvml.dll").symlink_to(Path(libraries.partition(":")[0], "libnvidia-ml.so.1"))
    search = {"LD_LIBRARY_PATH": f"{folder}:{libraries}"}
    return variables | search | environment_for("windows", folder)


@pytest.fixture(scope="module")
def kernel(windows, tmp_path_factory):
    with Kernel(tmp_path_factory.mktemp("notebook"), env=windows, load=False) as kernel:
        assert kernel.ok("%load_ext tfalloc_magic").stderr.count(LIMITS) == 1
        kernel.ok("import os, time\nfrom tfalloc_magic import Executor, isolated")
        yield kernel


def test_cells_run_in_the_kernel_with_no_further_notice(kernel):
    lines = "%tfalloc gpu=1 frac=0.5 isolate=all suspend=2m\n%tfalloc release\n%tfalloc suspend"
    assert kernel.ok(lines).text.strip() == ""
    cell = kernel.isolated("import asyncio\nawait asyncio.sleep(0)\nos.getpid()", "mem=8GB keep")
    assert (cell.value, cell.stderr) == (str(kernel.pid), "")
    assert "Wall time" in kernel.isolated("%%time\nx = 1").stdout
    kernel.ok("%%tfalloc setup\nx += 1")
    kernel.ok("get_ipython().run_cell_magic('tf_isolated', '', 'x += 1')")
    assert kernel.eval("x") == 3
    assert kernel.fails("%%tf_isolated\n1 / 0").reply["ename"] == "ZeroDivisionError"
    assert "frac" in kernel.fails("%tfalloc farc=0.5").error
    assert "RTX" in kernel.ok("%tfalloc").text and kernel.ok("%tfalloc monitor").displays
    assert json.loads(kernel.ok("%tfalloc status --json").stdout)["cards"][0]["name"] == "RTX"
    assert "RTX" in kernel.ok("import tfalloc_magic as t; t.allocate(0, 0.5); t.current()").stdout
    assert kernel.ok("%reload_ext tfalloc_magic").stderr == ""


def test_a_function_runs_in_a_process_of_its_own(kernel):
    result = kernel.ok("""
        scale = 2
        class Score:
            def scaled(self): return self.value * scale
        @isolated(gpu=0, mem="8GB")
        def work(n):
            if n: return work(n - 1)
            print("é"); score = Score(); score.value, score.pid = 21, os.getpid()
            return score
        score = work(2); scale = 3
    """)
    assert result.stdout == "é\n"
    assert kernel.eval("(type(score) is Score, score.scaled())") == (True, 63)
    assert kernel.eval("score.pid") != kernel.pid


def test_each_task_has_its_own_outcome(kernel):
    kernel.ok("""
        def trial(kind):
            print(kind)
            if kind == "dies": os._exit(3)
            return {"works": 1, "unsendable": (n for n in "")}[kind]
        with Executor(2, gpu="auto") as executor:
            futures = [executor.submit(trial, k) for k in ("works", "raises", "dies", "unsendable")]
            futures.append(executor.submit(isolated(timeout=0.1)(time.sleep), 300))
    """)
    assert kernel.eval("(futures[0].result(), futures[0].output)") == (1, "works\n")
    errors = kernel.eval("[type(future.exception()).__name__ for future in futures[1:]]")
    assert errors == ["KeyError", "WorkerError", "TravelError", "WorkerTimeoutError"]
    assert "[kind]" in kernel.fails("futures[1].result()").error


def test_a_task_sees_its_values_as_they_were_at_submit(kernel):
    kernel.ok("""
        import numpy as np
        data, futures = np.zeros(3), []
        with Executor(1) as executor:
            for rate in (1, 2):
                data += 1
                futures.append(executor.submit(lambda: (rate, int(data.__imul__(2)[0]), hash("a"))))
    """)
    first, second = kernel.eval("[future.result() for future in futures]")
    assert (first[:2], second[:2], first[2]) == ((1, 2), (2, 4), second[2])


def test_an_interrupt_and_a_cancellation_end_the_process(kernel):
    kernel.ok("def sleep(): print(os.getpid()); time.sleep(300)")
    cell = kernel.start("isolated(sleep)()")
    pid = int(kernel.read_until(cell, lambda r: r.stdout.endswith("\n")).stdout)
    kernel.interrupt()
    assert kernel.finish(cell).reply["ename"] == "KeyboardInterrupt" and not alive(pid)

    kernel.ok("executor = Executor(1); futures = [executor.submit(sleep) for _ in range(2)]")
    pid = int(wait_until(lambda: kernel.eval("futures[0].output.rpartition(chr(10))[0]")))
    kernel.ok("executor.shutdown(cancel_futures=True)")
    assert kernel.eval("[f.cancelled() for f in futures]") == [True, True] and not alive(pid)


def test_the_server_answers(windows, tmp_path):
    server = Server(tmp_path, windows)
    try:
        session = {
            "path": "a.ipynb",
            "type": "notebook",
            "name": "a",
            "kernel": {"name": "python3"},
        }
        assert server.request("POST", "api/sessions", session)[0] == 201
        status, data = server.request("GET", "tfalloc/snapshot")
    finally:
        server.stop()
    assert (status, data["cards"][0]["name"], data["kernels"][0]["path"]) == (200, "RTX", "a.ipynb")


@pytest.mark.parametrize("system", ["macos", "windows"])
def test_the_command_and_a_script(system, windows, tmp_path):
    env = windows if system == "windows" else environment_for(system, tmp_path)
    assert json.loads(scripts.command("status", "--json", env=env).stdout)["host"]["total"] > 0
    assert "needs Linux" in scripts.command("run", "--", "x.py", env=env, status=2).stderr
    source = "from tfalloc_magic import Executor; print(*Executor(mem='2GB').map(abs, [-1]))"
    output = scripts.complete(["-c", source], env)
    assert output.stdout == "1\n" and LIMITS in output.stderr


def test_a_script_that_ends_waits_for_its_tasks(windows, tmp_path):
    source = """
import pathlib, time
from tfalloc_magic import Executor
def touch(name): time.sleep(0.5); pathlib.Path(name).touch()
executor = Executor(1)
futures = [executor.submit(touch, name) for name in "ab"]
futures[0].add_done_callback(lambda future: print(future.exception()))
"""
    assert scripts.complete(["-c", source], windows, cwd=tmp_path).stdout == "None\n"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "b"]
