"""@isolated and Executor, in a notebook and in a script."""

import json
import signal
import textwrap

import psutil
import pytest

from tests.support.kernels import CPU_ONLY, WITHOUT_TENSORFLOW, wait_until
from tests.support.processes import alive
from tests.support.scripts import complete, start

SETUP = """
    import concurrent.futures as cf, os, pathlib, time
    from tfalloc_magic import Executor, TfallocError, isolated
    def linger(path):
        pathlib.Path(path).write_text(f"{os.getpid()}\\n"); time.sleep(300)
"""


@pytest.fixture
def notebook(bare_kernel):
    bare_kernel.ok(SETUP)
    return bare_kernel


def written(folder, source):
    """Writes a script, and returns the arguments that make Python run it."""
    (folder / "script.py").write_text(textwrap.dedent(source))
    return ["script.py"]


def run_script(folder, source, env=CPU_ONLY):
    return complete(written(folder, source), env, cwd=folder).stdout


def lingering(path):
    """Waits until a task has entered `linger(path)`, and returns its pid."""
    return int(wait_until(lambda: path.exists() and path.read_text()))


def test_a_script_needs_no_guard_and_loads_no_tensorflow(tmp_path):
    stdout = run_script(
        tmp_path,
        """
        import os, sys, traceback
        from tfalloc_magic import Executor, isolated
        SCALE = 3
        class Odd(Exception): pass

        @isolated(gpu="none")
        def scaled(values, plus=0):
            "Its own words."
            import tensorflow as tf
            print("in the worker")
            return tf.constant(values) * SCALE + plus, os.getpid()

        @isolated
        def factorial(n):
            if n < 0: raise Odd("negative")
            return n * factorial(n - 1) if n else 1

        tensor, pid = scaled([1, 2], plus=1)
        print(tensor.numpy().tolist(), pid != os.getpid(), scaled.__doc__, factorial(5))
        try:
            factorial(-1)
        except Odd:
            print('raise Odd("negative")' in traceback.format_exc())
        with Executor(2) as executor:
            print(list(executor.map(factorial, [3, 4])))
        print("tensorflow" in sys.modules)
        """,
    )
    assert stdout == "in the worker\n[4, 7] True Its own words. 120\nTrue\n[6, 24]\nFalse\n"


def test_a_function_in_a_notebook(notebook):
    result = notebook.ok("""
        rate = 2
        class Model:
            @isolated()
            def run(self, x):
                display("shown"); print("printed")
                return x * rate
        Model().run(4)
    """)
    assert (result.value, result.stdout) == ("8", "printed\n")
    assert result.displays == [{"text/plain": "'shown'"}]


def test_an_error_shows_the_workers_lines(notebook):
    notebook.ok("@isolated\ndef bad():\n    return open('/no/such/file')")
    result = notebook.fails("bad()")
    assert result.reply["ename"] == "FileNotFoundError"
    assert "return open(" in result.error


def test_an_isolated_cell_can_call_an_isolated_function(notebook):
    notebook.ok("@isolated\ndef whose(): return os.getpid()")
    assert notebook.isolated("whose() != os.getpid()").value == "True"


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("isolated(mem=8)", "8GB"),
        ("isolated(keep=True)", "does not take keep"),
        ("isolated('gpu=0')", "takes keywords"),
        ("Executor(0)", "1 or more"),
        ("Executor(gpu='atuo')", "auto"),
        ("isolated(timeout=1)(time.sleep)(300)", "timeout of 1 s"),
        ("isolated(os.abort)()", "SIGABRT"),
    ],
)
def test_refusals_and_deaths(notebook, code, words):
    assert words in notebook.fails(code).error


@pytest.mark.core
def test_each_task_has_its_own_worker_output_and_random_numbers(notebook):
    result = notebook.ok("""
        import numpy as np
        np.random.seed(0); seen = []
        def trial(n):
            seen.append(n); print("trial", n)
            return os.getpid(), np.random.rand(), len(seen), os.environ["OMP_NUM_THREADS"]
        with Executor(max_workers=64) as executor:
            futures = [executor.submit(trial, n) for n in range(4)]
        results = [future.result() for future in futures]
    """)
    pids, numbers, counts, threads = zip(*notebook.eval("results"), strict=True)
    assert len(set(pids)) == len(set(numbers)) == 4 and not any(map(alive, pids))
    assert counts == (1, 1, 1, 1)
    assert int(threads[0]) == max(1, notebook.eval("len(os.sched_getaffinity(0))") // 64)
    assert notebook.eval("[f.output for f in futures]") == [f"trial {n}\n" for n in range(4)]
    assert result.stdout == ""
    assert result.displays[-1]["text/plain"].startswith("4 of 4 tasks")


def test_no_more_workers_run_than_ulimit_allows(notebook):
    process = psutil.Process(notebook.pid)
    limits = process.rlimit(psutil.RLIMIT_NPROC)
    notebook.ok("def span(n): began = time.time(); time.sleep(0.2); return began, time.time()")
    process.rlimit(psutil.RLIMIT_NPROC, (1, limits[1]))
    try:
        made = notebook.ok("executor = Executor(3)")
    finally:
        process.rlimit(psutil.RLIMIT_NPROC, limits)
    assert "room for 1 at a time" in made.stderr
    first, second = notebook.eval("list(executor.map(span, range(2)))")
    assert first[1] < second[0]


def test_a_crash_fails_only_its_own_future(notebook):
    result = notebook.ok("""
        def trial(n):
            print("before")
            return os.kill(os.getpid(), 9) if n == 1 else 6 // (n - 2)
        with Executor(2) as executor:
            futures = [executor.submit(trial, n) for n in range(4)]
    """)
    errors = notebook.eval("[type(f.exception()).__name__ for f in futures]")
    assert errors == ["NoneType", "WorkerError", "ZeroDivisionError", "NoneType"]
    assert notebook.eval("(futures[3].result(), futures[1].output)") == (6, "before\n")
    assert "2 failed" in result.displays[-1]["text/plain"]


def test_each_task_has_its_own_log(notebook, tmp_path):
    notebook.ok(f"with Executor(2, logfile='{tmp_path}/t.log') as e: list(e.map(print, 'ab'))")
    assert {p.name: p.read_text() for p in tmp_path.iterdir()} == {
        "t-0.log": "a\n",
        "t-1.log": "b\n",
    }


@pytest.mark.parametrize(
    "stop", ["[f.cancel() for f in futures[::-1]]", "executor.shutdown(cancel_futures=True)"]
)
def test_cancelling_leaves_nothing_running(notebook, tmp_path, stop):
    notebook.ok(f"""
        executor = Executor(2)
        futures = [executor.submit(linger, f"{tmp_path}/{{n}}") for n in range(5)]
    """)
    pids = [lingering(tmp_path / name) for name in "01"]
    assert notebook.eval("[f.running() for f in futures]") == [True, True, False, False, False]
    notebook.ok(stop)
    assert not any(map(alive, pids))
    assert notebook.eval("[f.cancelled() for f in cf.wait(futures, 60).done]") == [True] * 5
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize(
    "waiting", ["futures[0].result()", "cf.wait(futures)", "executor.shutdown()"]
)
def test_an_interrupt_leaves_nothing_running(notebook, tmp_path, waiting):
    cell = notebook.start(f"""
        executor = Executor(2)
        futures = [executor.submit(linger, f"{tmp_path}/{{n}}") for n in range(5)]
        {waiting}
    """)
    pids = [lingering(tmp_path / name) for name in "01"]
    notebook.interrupt()
    assert notebook.finish(cell).reply["ename"] == "KeyboardInterrupt"
    assert not any(map(alive, pids))
    assert notebook.eval("all(f.cancelled() for f in futures)")


def test_an_interrupted_script_leaves_nothing_running(tmp_path):
    source = (
        SETUP
        + "    executor = Executor(1)\n    cf.wait([executor.submit(linger, n) for n in 'ab'])"
    )
    with start(written(tmp_path, source), WITHOUT_TENSORFLOW, cwd=tmp_path) as script:
        pid = lingering(tmp_path / "a")
        script.send_signal(signal.SIGINT)
        script.communicate(timeout=60)
    assert not alive(pid) and not (tmp_path / "b").exists()


def test_tasks_pack_onto_the_gpus_and_queue_for_room(new_machine, tmp_path):
    machine = new_machine("9216,5120")
    stdout = run_script(
        tmp_path,
        """
        import json, os, pathlib, time
        from tfalloc_magic import Executor
        def trial(n):
            import tensorflow as tf
            held = tf.raw_ops.Empty(shape=[3 << 28], dtype=tf.float32, init=False)
            began = time.time()
            pathlib.Path(f"began-{n}").touch()
            while len(list(pathlib.Path().glob("began-*"))) < 3: time.sleep(0.01)
            return os.environ["CUDA_VISIBLE_DEVICES"], began, time.time()
        with Executor(6, gpu="auto", mem="4GB") as executor:
            print(json.dumps(list(executor.map(trial, range(6)))))
        """,
        machine.env,
    )
    runs = json.loads(stdout)
    most = {}
    for gpu, began, _ in runs:
        at_once = sum(other == gpu and start <= began < end for other, start, end in runs)
        most[gpu] = max(most.get(gpu, 0), at_once)
    assert len(runs) == 6 and sorted(most.values()) == [1, 2]
    assert machine.usage(0) == machine.usage(1) == {}
