"""Measures what a snapshot costs: beside nvitop, gpustat and nvidia-smi, and as the machine grows.

Each tool is timed in a process of its own, since importing nvitop patches the NVML bindings. With
no real GPU the simulated driver stands in, and the rows say so.
"""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from benchmarks.table import Row

ROOT = Path(__file__).parents[1]
OURS = "from tfalloc_magic import snapshot as sample"
PEERS = {
    "nvitop": "from nvitop import take_snapshots as sample",
    "gpustat": "from gpustat import new_query as sample",
}
NVIDIA_SMI = """
import subprocess
def sample():
    subprocess.run(["nvidia-smi"], check=True, stdout=subprocess.DEVNULL)
"""
LATENCY = """
import statistics, timeit
sample()
print(1000 * statistics.median(timeit.repeat(sample, number=1, repeat=40)))
"""
CORE_SHARE = """
import time
sample()
cpu, wall = time.process_time(), time.monotonic()
for _ in range(12):
    time.sleep(1)
    sample()
print(100 * (time.process_time() - cpu) / (time.monotonic() - wall))
"""
# Each entry is another process's: it has a descriptor of its own, and a use that it has measured.
TABLE = """
import resource, statistics, timeit
from tfalloc_magic.gpus import locks, reservations as r
resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
cards = r.survey()[0].cards
entries = [
    r.Reservation(n, cards[n % 8].uuid, 1 << 30, user=f"user{n}", container=n) for n in range(500)
]
kept = [locks.Record(r._encode(entry), 0) for entry in entries]
def read(forget):
    for record in kept:
        record.set_gauge(r._gauge(1 << 29, 0))
    if forget:
        locks._bodies.clear(), r._decode.cache_clear()
    return timeit.timeit(r.survey, number=1)
assert len(r.survey()[1]) == 500
print(1000 * statistics.median(read({forget}) for _ in range(15)))
"""
# A GPU with nobody on it would flatter every tool.
OCCUPY = """
import ctypes, sys
cuda = ctypes.CDLL("libcuda.so.1")
assert not (cuda.cuInit(0) or cuda.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), 0))
print(flush=True)
sys.stdin.read()
"""


def figure(source: str, env: dict[str, str]) -> float:
    """Runs the source in a process of its own, and returns the number that it prints."""
    return float(subprocess.check_output([sys.executable, "-c", source], env=env, cwd=ROOT))


@contextlib.contextmanager
def simulated(gpus: int) -> Iterator[dict[str, str]]:
    """Yields the environment of a machine with this many simulated GPUs."""
    with tempfile.TemporaryDirectory() as folder:
        env = {**os.environ, "PYTHON": sys.executable}
        subprocess.check_output(["sh", ROOT / "tests/gpusim/build", folder], env=env)
        env.pop("CUDA_VISIBLE_DEVICES", None)
        yield {
            **env,
            "LD_LIBRARY_PATH": folder,
            "GPUSIM_DIR": f"{folder}/ledger",
            "GPUSIM_CARDS": ",".join(["81920"] * gpus),
        }


def beside_peers(env: dict[str, str], gpu: str) -> Iterator[Row]:
    """Yields our time for a snapshot beside each installed tool's, then our share of a core."""
    real = "GPUSIM_DIR" not in env
    peers = {name: source for name, source in PEERS.items() if find_spec(name)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", OCCUPY], env=env, **pipes) as occupant:
        if not occupant.stdout.readline():
            raise RuntimeError("could not open a CUDA context")
        ours = figure(OURS + LATENCY, env)
        goal, met = ("at most 2 ms", ours <= 2) if real else ("", None)
        for name, source in {**peers, **({"nvidia-smi": NVIDIA_SMI} if real else {})}.items():
            theirs = figure(source + LATENCY, env)
            yield Row(f"A snapshot of {gpu}", ours, theirs, name, "ms", goal, met)
        share = figure(OURS + CORE_SHARE, env)
        name = next(iter(peers), "a whole core")
        theirs = figure(peers[name] + CORE_SHARE, env) if peers else 100
        what = f"One sample a second of {gpu}"
        yield Row(what, share, theirs, name, "% of a core", "under 1%", share < 1)


def crowded(gpus: int, processes: int) -> float:
    """Returns the milliseconds of a snapshot of a crowded machine.

    The processes are real and have the driver loaded, so that each is looked up in full.
    """
    with simulated(gpus) as env, contextlib.ExitStack() as stack:
        loaded = {**env, "LD_PRELOAD": "libcuda.so.1"}
        for number in range(processes):
            process = stack.enter_context(subprocess.Popen(["sleep", "600"], env=loaded))
            stack.callback(process.kill)
            with open(f"{env['GPUSIM_DIR']}/others.{number % gpus}", "a") as users:
                print(process.pid, 1 << 30, file=users)
        return figure(OURS + LATENCY, env)


def reading_the_table() -> Row:
    """Returns the time to read 500 reservations, beside that of a process's first reading."""
    with simulated(8) as env:
        again, first = (figure(TABLE.replace("{forget}", str(n)), env) for n in (False, True))
    what = "Reading a table of 500 reservations"
    return Row(what, again, first, "the first reading", "ms", "under 10 ms", again < 10)


def measure() -> list[Row]:
    """Returns the table's rows: on real GPUs if there are any, and on simulated ones."""
    rows: list[Row] = []
    if shutil.which("nvidia-smi") and (
        count := subprocess.getoutput("nvidia-smi -L").count("UUID: GPU-")
    ):
        rows += beside_peers(dict(os.environ), "a real GPU" if count == 1 else f"{count} GPUs")
    if not shutil.which("gcc"):
        print("monitor: the rows on simulated GPUs need gcc", file=sys.stderr)
        return rows
    if not rows:
        with simulated(1) as env:
            rows += beside_peers(env, "a simulated GPU")
    small, large = crowded(1, 50), crowded(8, 500)
    what, baseline = "A snapshot of 8 simulated GPUs and 500 processes", "1 GPU and 50 processes"
    # Linear is 10 times; the rest allows for noise between the two runs.
    return [
        *rows,
        Row(what, large, small, baseline, "ms", "linear: about 10x", large <= 12 * small),
        reading_the_table(),
    ]
