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
    assert "return open(" in result.error and "tfalloc_magic/" not in result.error
    assert "tfalloc_magic/" not in notebook.fails("Executor(1).submit(bad).result()").error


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


def test_a_task_sees_its_values_as_they_were_at_submit(notebook):
    notebook.ok("""
        import numpy as np, psutil
        data, config, futures = np.zeros((1 << 18, 3))[:, :2], {}, []
        def trial(config, gate):
            while not os.path.exists(gate): time.sleep(0.01)
            return config["lr"], lr, int(data[-1, 1])
        executor = Executor(1)
        for lr in (1, 2, 3, 4):
            config["lr"], data[-1, 1] = lr, lr > 3
            futures.append(executor.submit(trial, config, "gate-of-submit"))
        maps = [line.split()[4] for line in open("/proc/self/maps") if "memfd:tfalloc" in line]
        pathlib.Path("gate-of-submit").touch()
    """)
    results = notebook.eval("[future.result() for future in futures]")
    assert results == [(1, 1, 0), (2, 2, 0), (3, 3, 0), (4, 4, 1)]
    assert len(set(notebook.eval("maps"))) == 2


def test_a_long_queue_of_large_arguments_needs_few_descriptors(notebook):
    notebook.ok("""
        import numpy as np
        def last(array, gate):
            while not os.path.exists(gate): time.sleep(0.01)
            return int(array[-1])
        executor, before = Executor(1), len(os.listdir("/proc/self/fd"))
        arrays = (np.full(1 << 20, n, "u1") for n in range(60))
        futures = [executor.submit(last, array, "gate-of-queue") for array in arrays]
        added = len(os.listdir("/proc/self/fd")) - before
        for future in futures[3:]: future.cancel()
        pathlib.Path("gate-of-queue").touch()
    """)
    assert notebook.eval("[future.result() for future in futures[:3]]") == [0, 1, 2]
    assert notebook.eval("added") < 30


@pytest.mark.parametrize("short", ["worker", "caller"])
def test_a_result_that_does_not_fit_costs_only_its_largest_part(notebook, short):
    notebook.ok("""
        import numpy as np, psutil, resource
        @isolated
        def train(short):
            if short == "worker":
                resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, -1))
            else:
                room = psutil.Process(caller).memory_info().vms + (100 << 20)
                resource.prlimit(caller, resource.RLIMIT_AS, (room, -1))
            return {"score": 0.5, "weights": np.zeros(200 << 20, "u1")}
        caller = os.getpid()
    """)
    try:
        result = notebook.ok(f"result = train({short!r})")
    finally:
        psutil.Process(notebook.pid).rlimit(psutil.RLIMIT_AS, (-1, -1))
    assert f"ndarray in the result did not come back: the {short} " in result.stderr
    assert notebook.eval("result['score']") == 0.5
    error = notebook.fails("result['weights'].sum()")
    assert error.reply["ename"] == "TravelError" and "within the function" in error.error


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


RELEASED_PICKLE = (
    b"\x80\x04\x95s\x00\x00\x00\x00\x00\x00\x00]\x94(\x8c\x13tfalloc_magic.tasks\x94\x8c\t_Isolated"
    b"\x94\x93\x94\x8c\x05posix\x94\x8c\x06getpid\x94\x93\x94\x8c\x14gpu=none timeout=90s\x94\x86"
    b"\x94R\x94h\x03\x8c\x08builtins\x94\x8c\x03abs\x94\x93\x94\x8c\x00\x94\x86\x94R\x94e."
)
"""Release 0.1.0's pickle of `[isolated(os.getpid, gpu="none", timeout=90), isolated(abs)]`."""


@pytest.mark.core
def test_a_released_pickle_of_an_isolated_function_opens_and_runs(notebook):
    notebook.ok(f"import pickle; getpid, absolute = pickle.loads({RELEASED_PICKLE!r})")
    assert notebook.eval("(getpid() != os.getpid(), absolute(-3))") == (True, 3)
    assert notebook.eval("getpid.__name__") == "getpid"
    assert b"gpu=none timeout=90s" in notebook.eval("pickle.dumps(getpid)")
