"""A snapshot of a crowded machine, with the server's kernels that go with it."""

import time

from tfalloc_magic.gpus.model import Card, Process, SlurmWorker, Snapshot
from tfalloc_magic.monitor.server.kernels import Kernel, Session
from tfalloc_magic.system.units import GIB

NOW = time.time()
LONG_NAME = "a_comparison_of_optimizers_and_schedules_on_the_whole_data_set_final_v2.ipynb"
_PATHS = [
    "everywhere.ipynb",
    f"experiments/{LONG_NAME}",
    "remote.ipynb",
    *(f"sweeps/run_{number}/notebooks/train.ipynb" for number in range(17)),
    *(f"{name}.ipynb" for name in ("away", "broken", "sweep", "turn_b")),
]
KERNELS = [
    Kernel(f"k{pid}", pid, "idle", None, (Session(path, "notebook", None),), "kernel.json")
    for pid, path in enumerate(_PATHS, 4_100_000)
]


def _of(kernel, memory, role="kernel", pid=None, **fields):
    known = {
        "user": "ann",
        "notebook": kernel.notebook,
        "kernel": kernel.pid,
        "started": NOW - 90_000,
    }
    return Process(pid or kernel.pid, memory, role=role, **known, **fields)


_SCRIPT = Process(
    4_000_000,
    9 * GIB,
    user="beatrice",
    command="python -m training.pretrain --checkpoint /data/runs/very/long/path --seed 17",
    started=NOW - 300_000,
    share=12 * GIB,
    idle_since=NOW - 2 * 86400,
    idle_at_least=True,
)


_AWAY, _BROKEN, _SWEEP, _TURN = KERNELS[20:]
_NEIGHBOUR = Process(7, 30 * GIB, "carol", share=36 * GIB, container="1f2e3")
_QUEUE = {"share": 40 * GIB, "waiting_since": NOW - 200, "waits_for": (_NEIGHBOUR.key,)}
_SUSPENDED = {"share": 8 * GIB, "host_memory": 9 * GIB, "suspended": True}
_TIMED = {"share": 8 * GIB, "live": 3 * GIB, "cached": GIB, "suspends_at": NOW + 80.5}


def _card(index):
    processes = [_of(KERNELS[0], 2 * GIB, idle_since=NOW - 3 * 3600)]
    processes += [_of(kernel, GIB) for kernel in KERNELS[3 + index : 20 : 8]]
    if index == 1:
        kept = _of(KERNELS[1], 6 * GIB, "kept", 4_100_100, share=8 * GIB, release_at=NOW + 200)
        processes += [kept, _SCRIPT]
    lists = {}
    if index == 2:
        processes += [_NEIGHBOUR, _of(_TURN, 5 * GIB, gives_way=True, **_TIMED)]
        lists["waiting"] = tuple(_of(_SWEEP, None, place=n, **_QUEUE) for n in range(1, 9))
        away, lost = _of(_AWAY, None, **_SUSPENDED), _of(_BROKEN, None, lost=True, **_SUSPENDED)
        lists["suspended"] = away, lost
    used = sum(process.memory for process in processes)
    room = 80 * GIB - sum(process.share or process.memory for process in processes)
    figures = (80 * GIB, used, 80 * GIB - used, tuple(processes))
    sensors = {"utilization": 12 * index, "temperature": 40 + index, "power": 90.0}
    return Card(index, f"GPU-{index}", "Simulated GPU", *figures, room=room, **sensors, **lists)


_JOB = SlurmWorker(_of(KERNELS[2], None, "worker", 4_100_101), "42", "queued", reason="Resources")
SNAPSHOT = Snapshot(tuple(map(_card, range(8))), time=NOW, slurm_workers=(_JOB,))
