"""Cells and sweeps through a real controller and two node daemons, all on this host."""

import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest

from tests.support.kernels import WITHOUT_TENSORFLOW, Kernel, environment, isolated, wait_until
from tests.support.needs import other_python
from tests.support.slurm import Cluster

ON_SLURM = {"TFALLOC_DEFAULTS": "on=slurm"}
SLEEP = "import time\nx = 2\nprint('ready')\ntime.sleep(300)"


@pytest.fixture(scope="module")
def cluster():
    cluster = Cluster()
    try:
        cluster.start()
        yield cluster
    finally:
        cluster.close()


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    return tmp_path_factory.mktemp("shared")


@pytest.fixture(scope="module")
def env(cluster, shared, new_machine):
    """The login node's variables. They hide TensorFlow, which each job would import anew."""
    gpus = new_machine("8192,16384").env
    return {**gpus, **cluster.env, **WITHOUT_TENSORFLOW, "TFALLOC_SHARED_DIR": shared}


@pytest.fixture(scope="module")
def login_node(env, tmp_path_factory):
    with Kernel(tmp_path_factory.mktemp("notebook"), env=env | ON_SLURM) as kernel:
        yield kernel


@contextmanager
def leaving_nothing(kernel, cluster, shared):
    """Sets `x`, and checks that the block ends with no job and no file left."""
    kernel.ok("x = 1")
    yield
    kernel.ok("%tfalloc reset")
    try:
        wait_until(lambda: not cluster.jobs() and not list(shared.iterdir()))
    finally:
        cluster.cancel_all()


@pytest.fixture
def kernel(login_node, cluster, shared):
    with leaving_nothing(login_node, cluster, shared):
        yield login_node


@pytest.fixture
def tensorflow_kernel(new_kernel, env, cluster, shared):
    kernel = new_kernel(env={**env, **ON_SLURM, "PYTHONPATH": environment()["PYTHONPATH"]})
    with leaving_nothing(kernel, cluster, shared):
        yield kernel


def block_the_gpus(cluster):
    job = cluster.run("sbatch", "--parsable", "--gpus=2", "-o", "/dev/null", "--wrap", "sleep 300")
    wait_until(lambda: cluster.jobs().get(job.strip()) == "RUNNING")
    return job.strip()


def start_sleeping(kernel, cluster, settings=""):
    cell = kernel.start(isolated(SLEEP, settings))
    kernel.read_until(cell, lambda r: "ready" in r.stdout)
    (job,) = cluster.jobs()
    return cell, job


def test_a_cell_behaves_as_it_does_locally(tensorflow_kernel, cluster, tmp_path):
    kernel = tensorflow_kernel
    kernel.ok("import numpy as np\nbig = np.arange(10_000_000)")
    settings = f"keep frac=0.5 srun='--partition=gpu --comment=\"a; touch {tmp_path}/x `id`\"'"
    result = kernel.isolated(
        """
        import os, tensorflow as tf, matplotlib.pyplot as plt
        node, doubled, v = os.environ["SLURMD_NODENAME"], big * 2, tf.Variable([1.0, 2.0])
        print(len(tf.config.list_logical_devices("GPU"))); plt.plot([2, 1]); plt.show()
        """,
        settings,
    )
    assert result.stdout == "1\n"
    assert len([data for data in result.displays if "image/png" in data]) == 1
    line = result.displays[-1]["text/plain"]
    assert re.match(r"GPU 0 as /GPU:0 on n1 \(Slurm job \d+\) .* of 4 GiB · kept", line)
    assert kernel.eval("(node, int(doubled[-1]))") == ("n1", 19_999_998)
    assert f"a; touch {tmp_path}/x `id`" in cluster.run("scontrol", "show", "job")
    assert not (tmp_path / "x").exists()

    cell = kernel.start(isolated(SLEEP, settings))
    kernel.read_until(cell, lambda r: "ready" in r.stdout)
    kernel.interrupt()
    assert kernel.finish(cell).reply["ename"] == "KeyboardInterrupt"
    assert kernel.eval("x") == 2 and len(cluster.jobs()) == 1

    other = kernel.isolated(
        "v.numpy().tolist(), os.environ['SLURMD_NODENAME']", "gpu=none srun='-p cpu'"
    )
    assert other.value == "([1.0, 2.0], 'n2')"
    assert not kernel.eval("'tensorflow' in __import__('sys').modules")


def test_a_queued_cell_shows_why_and_can_be_interrupted(kernel, cluster):
    blocker = block_the_gpus(cluster)
    cell = kernel.start(isolated("x = 2"))
    kernel.read_until(cell, lambda r: "queued: Resources" in r.text)
    (job,) = set(cluster.jobs()) - {blocker}
    assert f"Slurm job {job} " in cell.text
    kernel.interrupt()
    assert kernel.finish(cell).reply["ename"] == "KeyboardInterrupt"
    wait_until(lambda: list(cluster.jobs()) == [blocker])

    cell = kernel.start(isolated("import time; x = 3; time.sleep(300)", "timeout=1"))
    kernel.read_until(cell, lambda r: "queued" in r.text)
    cluster.run("scancel", blocker)
    assert kernel.finish(cell).reply["ename"] == "WorkerTimeoutError"
    assert kernel.eval("x") == 3


def test_another_environment_on_the_node(kernel):
    python = other_python()
    result = kernel.isolated("import sys\nprint(sys.executable, x)", f"python={python}")
    assert result.stdout == f"{python} 1\n"


def test_a_bad_partition(kernel):
    assert "invalid partition" in kernel.fails(isolated("x = 2", "srun=--partition=nope")).error
    assert kernel.eval("x") == 1


def test_an_outside_scancel(kernel, cluster):
    cell, job = start_sleeping(kernel, cluster)
    cluster.run("scancel", job)
    assert f"job {job} as CANCELLED" in kernel.finish(cell).error
    assert kernel.eval("x") == 1


def test_a_time_limit(kernel, cluster):
    cell, job = start_sleeping(kernel, cluster, "srun=--time=30")
    cluster.run("scontrol", "update", f"JobId={job}", "EndTime=now+1")
    error = kernel.finish(cell).error
    assert "TIMEOUT" in error and "--time" in error
    assert kernel.eval("x") == 1


def test_an_out_of_memory_kill(kernel):
    code = "import time\nx = b'1' * (2 << 30)\ntime.sleep(300)"
    assert "OUT_OF_MEMORY" in kernel.fails(isolated(code, "srun=--mem=2G")).error
    assert kernel.eval("x") == 1


def test_a_node_that_cannot_see_the_folder(kernel, shared, tmp_path):
    prolog = tmp_path / "prolog"
    prolog.write_text(f"#!/bin/sh\nrmdir {shared}/tfalloc-*\necho print Welcome to the node\n")
    prolog.chmod(0o755)
    error = kernel.fails(isolated("x = 2", f"srun=--task-prolog={prolog}")).error
    assert "cannot see" in error and "TFALLOC_SHARED_DIR" in error


@pytest.mark.parametrize("state", ["PENDING", "RUNNING"])
def test_the_kernels_death_cancels_the_job(new_kernel, env, cluster, shared, state):
    others = [block_the_gpus(cluster)] if state == "PENDING" else []
    kernel = new_kernel(env=env | ON_SLURM)
    cell = kernel.start(isolated(SLEEP))
    kernel.read_until(cell, lambda r: "ready" in r.stdout or (others and "queued" in r.text))
    assert state in cluster.jobs().values()
    os.kill(kernel.pid, signal.SIGKILL)
    wait_until(lambda: list(cluster.jobs()) == others and not list(shared.iterdir()))
    cluster.cancel_all()


def test_a_sweep(kernel, shared):
    kernel.ok(f"""
        import numpy as np, os, pathlib
        from tfalloc_magic import Executor
        def trial(n, data):
            if n == 1: os.kill(os.getpid(), 9)
            files = [p.stat() for p in pathlib.Path({str(shared)!r}).glob("*/*")]
            copies = {{file.st_ino for file in files if file.st_size >= data.nbytes}}
            return os.environ["SLURM_JOB_ID"], int(data[n]), len(copies)
        data = np.arange(4_000_000)
        with Executor(3, on="slurm", mem="2GB") as executor:
            futures = [executor.submit(trial, n, data) for n in range(3)]
    """)
    assert "SIGKILL" in kernel.eval("str(futures[1].exception())")
    first, last = kernel.eval("futures[0].result()"), kernel.eval("futures[2].result()")
    assert first[0] != last[0] and (first[1:], last[1:]) == ((0, 1), (2, 1))


def test_cancelling_a_sweep_cancels_its_jobs(kernel, cluster):
    kernel.ok("""
        import time
        from tfalloc_magic import Executor
        executor = Executor(3, on="slurm")
        futures = [executor.submit(time.sleep, 300) for _ in range(5)]
    """)
    wait_until(lambda: sorted(cluster.jobs().values()) == ["PENDING", "RUNNING", "RUNNING"])
    kernel.ok("executor.shutdown(cancel_futures=True)")
    assert kernel.eval("all(f.cancelled() for f in futures)")


def test_inside_an_allocation(cluster, env, tmp_path):
    (tmp_path / "script.py").write_text(
        "import os\nfrom tfalloc_magic import isolated\n"
        "def where(): return os.environ['SLURM_JOB_ID'], os.environ['SLURMD_NODENAME']\n"
        "step = isolated(on='slurm')(where)()\n"
        "job = isolated(on='slurm', gpu='none', srun='-p cpu')(where)()\n"
        "print(step == where(), job[0] != step[0], job[1])"
    )
    command = ["srun", "--gpus=1", sys.executable, "script.py"]
    output = subprocess.check_output(command, env=environment(env), cwd=tmp_path, timeout=200)
    assert output == b"True True n2\n"
