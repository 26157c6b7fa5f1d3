"""Machines with simulated GPUs: see tests/gpusim/README.md."""

import os
import struct
import uuid
from pathlib import Path

RUNNING, LOCKED, CHECKPOINTED, FAILED = range(4)


class Machine:
    """One set of GPUs. Processes started with `env` share them, and a registry of their own."""

    def __init__(self, libraries, ledger, gpus="16384,24576", **variables):
        self.ledger = Path(ledger)
        self.locks = self.ledger / "locks"
        self.locks.touch()
        search = filter(None, [str(libraries), os.environ.get("LD_LIBRARY_PATH")])
        self.env = {
            "LD_LIBRARY_PATH": os.pathsep.join(search),
            "GPUSIM_DIR": str(ledger),
            "GPUSIM_CARDS": gpus,
            "CUDA_VISIBLE_DEVICES": None,
            "_TFALLOC_REGISTRY": uuid.uuid4().hex[:6],
            # All machines have one library, so its locks would make one table of reservations.
            "_TFALLOC_LOCKS": str(self.locks),
            **variables,
        }

    def state(self, pid):
        """Returns the checkpoint state of a process, or None if it never initialised CUDA."""
        try:
            return struct.unpack_from("8xi", (self.ledger / f"state.{pid}").read_bytes())[0]
        except (OSError, struct.error):
            return None

    def usage(self, gpu, managed=False):
        """Returns MiB by live pid, read from the driver's ledger and not through the product."""
        held = {}
        for entry in self.ledger.glob(f"[0-9]*.{gpu}"):
            pid = int(entry.stem)
            try:
                stat = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
                start, context, device, paged = map(int, entry.read_text().split())
            except (OSError, ValueError):
                continue
            if self.state(pid) in (CHECKPOINTED, FAILED):
                continue
            if context and stat[0] != "Z" and int(stat[19]) == start:
                held[pid] = (paged if managed else context + device) >> 20
        return held
