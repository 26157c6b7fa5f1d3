"""Cells and sweeps through a real controller and node daemons, all on this host."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest

from tests.gpusim.driver import uuid
from tests.support import scripts
from tests.support.kernels import WITHOUT_TENSORFLOW, Kernel, environment, isolated, wait_until
from tests.support.needs import other_python
from tests.support.probe import Probe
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
def env(cluster, shared, new_machine, tmp_path_factory):
    """The login node's variables. They also hide jedi, which each job would import anew."""
    hiding = tmp_path_factory.mktemp("hiding")
    (hiding / "jedi.py").write_text("raise ImportError")
    path = f"{hiding}{os.pathsep}{WITHOUT_TENSORFLOW['PYTHONPATH']}"
    gpus = new_machine("8192,16384").env
    return {**gpus, **cluster.env, "PYTHONPATH": path, "TFALLOC_SHARED_DIR": shared}


@pytest.fixture(scope="module", autouse=True)
def overdue(cluster, env, tmp_path_factory):
    """A script whose job is past its time limit. Slurm looks every 30 s, so it starts first."""
    source = (
        "import time, tfalloc_magic\n"
        "def work(): print('ready'); time.sleep(300)\n"
        "tfalloc_magic.isolated(on='slurm', gpu='none', srun='-p aside --time=30')(work)()"
    )
    own = {"TFALLOC_SHARED_DIR": tmp_path_factory.mktemp("aside"), "_TFALLOC_REGISTRY": "aside"}
    with scripts.start(["-u", "-c", source], env | own) as script:
        assert script.stdout.readline() == "ready\n"
        (job,) = cluster.jobs("aside")
        cluster.run("scontrol", "update", f"JobId={job}", "EndTime=now+1")
        yield script
        script.kill()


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


def in_the_monitor(env):
    with Probe(env) as probe:
        return probe.snapshot().slurm_workers


def test_a_queued_cell_shows_why_and_can_be_interrupted(kernel, cluster, env):
    blocker = block_the_gpus(cluster)
    cell = kernel.start(isolated("x = 2"))
    kernel.read_until(cell, lambda r: "queued: Resources" in r.text)
    (job,) = set(cluster.jobs()) - {blocker}
    assert f"Slurm job {job} " in cell.text
    (listed,) = in_the_monitor(env)
    assert (listed.job, listed.state, listed.reason) == (job, "queued", "Resources")
    assert (listed.node, listed.process.kernel) == (None, kernel.pid)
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


@pytest.mark.parametrize(
    ("option", "words"),
    [("--partition=nope", "invalid partition"), ("--cpu-bind=map_cpu:999", "cpu bind request")],
)
def test_a_failure_shows_slurms_own_reason(kernel, option, words):
    error = kernel.fails(isolated("x = 2", f"srun={option}")).error
    assert words in error and "cancelled" not in error
    assert kernel.eval("x") == 1


def test_a_cell_on_a_shard_is_in_the_monitor_until_an_outside_scancel(kernel, cluster, env):
    cell, job = start_sleeping(kernel, cluster, "keep srun=--gres=shard:1")
    assert "gres:shard:1" in cluster.run("scontrol", "show", "job", job)
    (listed,) = in_the_monitor(env)
    assert (listed.job, listed.state, listed.node) == (job, "running", "n1")
    assert (listed.process.role, listed.process.kernel) == ("kept", kernel.pid)
    cluster.run("scancel", job)
    assert f"job {job} as CANCELLED" in kernel.finish(cell).error
    assert kernel.eval("x") == 1 and not in_the_monitor(env)


def test_the_sidebars_stop_withdraws_a_queued_job(kernel, cluster, env):
    blocker = block_the_gpus(cluster)
    cell = kernel.read_until(kernel.start(isolated("x = 2")), lambda r: "queued" in r.text)
    with Probe(env) as probe:
        process = probe.snapshot().slurm_workers[0].process
        probe.run("from tfalloc_magic.monitor.server.actions import stop")
        probe.run(f"stop({process.pid}, {process.started}, [{kernel.pid}])")
        assert "stopped from the GPU sidebar" in kernel.finish(cell).error
    wait_until(lambda: list(cluster.jobs()) == [blocker])
    cluster.cancel_all()


def test_an_out_of_memory_kill(kernel):
    code = "import time\nx = b'1' * (800 << 20)\ntime.sleep(300)"
    assert "OUT_OF_MEMORY" in kernel.fails(isolated(code, "srun=--mem=700M")).error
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


IN_AN_ALLOCATION = """
import json, os, pathlib, sys, time
from tfalloc_magic import Executor, isolated

def meet(name):
    "Returns only if the other task runs at the same time."
    pathlib.Path(name).touch()
    while not (os.path.exists("a") and os.path.exists("b")):
        time.sleep(0.02)
    return where()

def where():
    job, node, gpus = map(os.getenv, ["SLURM_JOB_ID", "SLURMD_NODENAME", "CUDA_VISIBLE_DEVICES"])
    return dict(job=job, node=node, gpus=gpus, cpus=sorted(os.sched_getaffinity(0)))

with Executor(on="slurm", **json.loads(sys.argv[1])) as executor:
    places = [where(), *executor.map(meet, "ab")]
if sys.argv[2:]:
    places.append(isolated(on="slurm", gpu="none", srun=sys.argv[2])(where)())
pathlib.Path("draft").write_text(json.dumps(places))
os.rename("draft", "places")
"""


@pytest.fixture
def inside(cluster, env, tmp_path):
    """Runs that script under srun or sbatch. Returns where it ran, and then where its tasks did."""
    (tmp_path / "script.py").write_text(IN_AN_ALLOCATION)

    def run(launcher, settings=None, *new_job):
        script = [sys.executable, "script.py", json.dumps(settings or {}), *new_job]
        words = ["--wrap", shlex.join(script)] if launcher.startswith("sbatch") else script
        subprocess.run([*launcher.split(), *words], env=environment(env), cwd=tmp_path, check=True)
        wait_until(lambda: not cluster.jobs(), timeout=120)
        assert (tmp_path / "places").exists(), [log.read_text() for log in tmp_path.glob("*.out")]
        return json.loads((tmp_path / "places").read_text())

    yield run
    cluster.cancel_all()


def test_from_a_step_as_under_batchspawner(inside):
    launcher = "srun --gpus=2 --cpus-per-task=2 --cpu-bind=threads --mem=3G"
    kernel, first, second, elsewhere = inside(launcher, {}, "-p cpu")
    assert first["job"] == second["job"] == kernel["job"] != elsewhere["job"]
    assert {first["gpus"], second["gpus"]} == {uuid(0), uuid(1)}
    assert (len(first["cpus"]), len(second["cpus"]), elsewhere["node"]) == (2, 2, "n2")


def test_from_a_batch_script_with_a_memory_limit(inside):
    script, first, second = inside("sbatch --gres=gpu:2 --cpus-per-task=2 --mem=3G")
    assert first["job"] == second["job"] == script["job"]
    assert {first["gpus"], second["gpus"]} == {uuid(0), uuid(1)}
    assert len(first["cpus"]) == len(second["cpus"]) == 2


def test_tasks_spread_over_an_allocations_nodes_and_stay_on_its_cpus(inside):
    _, first, second = inside("sbatch --partition=both --nodes=2", {"gpu": "none"})
    assert {first["node"], second["node"]} == {"n1", "n2"}
    assert len(first["cpus"]) == len(second["cpus"]) == 1


def test_a_time_limit(overdue):
    assert re.search("TIMEOUT.*--time=MINUTES.*DUE TO TIME LIMIT", overdue.stderr.read(), re.DOTALL)
