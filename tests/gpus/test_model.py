"""Users keep pickles of snapshots. snapshot.pickle has `SAVED`, as the first release wrote it."""

import pickle
from dataclasses import MISSING, fields
from pathlib import Path

import pytest

from tfalloc_magic.gpus.model import Card, Host, Process, SlurmWorker, Snapshot

pytestmark = pytest.mark.core

PROCESS = {
    "pid": 4242,
    "memory": 3 << 30,
    "user": "ann",
    "command": "python -m ipykernel_launcher",
    "notebook": "work/模型.ipynb",
    "started": 1000.25,
    "role": "kept",
    "kernel": 4200,
    "cell": 7,
    "share": 2 << 30,
    "release_at": 2000.5,
    "host_memory": 900 << 20,
    "unknown": {"memory": "no figure"},
    "waiting_for": "thread fit",
    "suspended": True,
    "idle_since": 1500.75,
    "idle_at_least": True,
    "over_share": 1 << 30,
    "family_share": 5 << 29,
}


def process(pid):
    return Process(**PROCESS | {"pid": pid})


CARD = {
    "index": 1,
    "uuid": "MIG-9e37ab",
    "name": "NVIDIA A100",
    "total": 40 << 30,
    "used": 4 << 30,
    "free": 36 << 30,
    "processes": (process(4242),),
    "mig_index": 2,
    "compute_capability": (8, 0),
    "error": "the GPU is lost",
    "utilization": 87,
    "temperature": 62,
    "power": 210.5,
    "power_limit": 400.0,
    "reserved": (process(2),),
    "waiting": (process(3),),
    "unknown": {"power": "not supported by this GPU"},
    "suspended": (process(4),),
    "integrated": True,
    "compute_mode": "exclusive",
    "compute_pids": (4242,),
}
HOST = {"name": "gpu01", "total": 128 << 30, "used": 20 << 30, "processes": (process(5),)}
WORKER = {"process": process(6), "job": "12", "state": "queued", "node": "n1", "reason": "Priority"}
SAVED = {
    "cards": (Card(**CARD),),
    "error": "No driver.",
    "driver": "550.54",
    "host": Host(**HOST),
    "time": 3000.125,
    "slurm_workers": (SlurmWorker(**WORKER),),
}


def test_a_snapshot_that_a_release_has_pickled_opens_with_every_field():
    opened = pickle.loads(Path(__file__).with_name("snapshot.pickle").read_bytes())
    (card,), (worker,) = opened.cards, opened.slurm_workers
    for part, kind, saved in [
        (opened, Snapshot, SAVED),
        (card, Card, CARD),
        (card.processes[0], Process, PROCESS),
        (opened.host, Host, HOST),
        (worker, SlurmWorker, WORKER),
    ]:
        assert type(part) is kind
        assert {f.name: getattr(part, f.name) for f in fields(kind) if f.name in saved} == saved
        # A field that is newer than the pickle can get its value only from the class.
        assert all(f.default is not MISSING for f in fields(kind) if f.name not in saved)
    assert card.unattributed == 1 << 30
