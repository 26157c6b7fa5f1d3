"""Finds out whether a restore works on this machine, on a process that has nothing to lose.

A driver can checkpoint a process and then fail to restore it: 570 does so in a container that has
only some of the host's GPUs. The answer is kept until the machine, its driver or its GPUs change.
"""

import ctypes
import glob
import hashlib
import os
import platform
import subprocess
import sys
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from itertools import count
from typing import NamedTuple

from tfalloc_magic.boot import boot_command
from tfalloc_magic.errors import ShareError
from tfalloc_magic.gpus import checkpoint, cuda, sampler
from tfalloc_magic.gpus.checkpoint import Checkpointer, DriverError
from tfalloc_magic.shares.environment import MASK
from tfalloc_magic.suspension import support, turns
from tfalloc_magic.system import platforms, procfs
from tfalloc_magic.system.units import GIB

_PATIENCE = 60
_FAILURE_LASTS = 3600
"""Seconds for which a failure is remembered. Its cause may have been a passing one."""
_NO_ROOM = 75
"""The exit status of a trial that tells nothing."""


class Refusal(NamedTuple):
    reason: str
    is_lasting: bool


def why_not(uuids: Collection[str]) -> Refusal | None:
    """Returns what speaks against checkpointing a process on these GPUs."""
    snapshot = sampler.cards()
    machine = (
        procfs.read("sys", "kernel/random/boot_id"),
        snapshot.driver,
        glob.glob("/dev/nvidia*"),
    )
    key = hashlib.sha256(repr([*machine, [c.uuid for c in snapshot.cards]]).encode()).hexdigest()
    file, failure = platforms.cache_home() / "restores" / key[:32], None
    with suppress(OSError):
        failure = file.read_text("utf-8")
        if failure and time.time() - file.stat().st_mtime > _FAILURE_LASTS:
            failure = None
    if failure is None and (failure := _try_on(min(uuids))) is not None:
        with suppress(OSError):
            file.parent.mkdir(parents=True, exist_ok=True)
            (draft := file.with_suffix(f".{os.getpid()}")).write_text(failure, "utf-8")
            draft.replace(file)
    if failure:
        return Refusal(f"in a trial on this machine, {failure}.", is_lasting=True)
    # A full GPU is when suspending matters most. From these versions on, no fault is known.
    is_trusted = support.version(snapshot) >= (580 if platform.machine() == "x86_64" else 595)
    if failure is None and not is_trusted:
        return Refusal("the GPU has no room for a trial of whether a restore works here.", False)
    return None


def _try_on(uuid: str) -> str | None:
    """Returns what has failed, "" if nothing has, or None if the trial could not be made."""
    try:
        # The request looks for room once, since a trial is not worth queueing for.
        request = replace(turns.room(os.getpid(), 0, {}, {uuid: GIB}, 0), skips_queue=True)
        claim = request.wait(lambda text: None, cancelled=map(bool, count()).__next__)
    except (ShareError, KeyboardInterrupt):
        return None
    try:
        trial = subprocess.run(
            boot_command(sys.executable, "suspension.trial", {}),
            env={**os.environ, MASK: uuid},
            capture_output=True,
            text=True,
            timeout=_PATIENCE,
        )
    except subprocess.TimeoutExpired:
        return "the driver has hung"
    finally:
        claim.release()
    return trial.stdout.strip() if trial.returncode == 0 else None


def main() -> None:
    """Takes a fork that has a context through each step, and prints any failure."""
    (ready, has_context), (ended, lifeline) = os.pipe(), os.pipe()
    if not (child := os.fork()):
        os.close(lifeline)
        cuda.initialize()
        if not ctypes.CDLL("libcuda.so.1").cuDevicePrimaryCtxRetain(ctypes.c_buffer(8), 0):
            os.write(has_context, b".")
            os.read(ended, 1)
        os._exit(0)
    os.close(has_context)
    try:
        if not os.read(ready, 1):
            sys.exit(_NO_ROOM)
        driver = Checkpointer(child)
        for step in checkpoint.AFTER:
            driver.do(step)
    except DriverError as error:
        if error.code == checkpoint.OUT_OF_MEMORY:
            sys.exit(_NO_ROOM)
        print(error)
    finally:
        os.close(lifeline)
        os.waitpid(child, 0)
