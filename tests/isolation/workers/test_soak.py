"""Cells under kills, interrupts, limits, timers and restarts. None may lose work without warning.

TFALLOC_SOAK_CELLS=1000 makes the long run, and TFALLOC_SOAK_SEED another sequence.
"""

import os
import random
import signal
import time
from collections import Counter
from contextlib import nullcontext, suppress
from functools import partial
from unittest import mock

import psutil
import pytest

from tests.gpusim.driver import hold
from tests.support.kernels import WITHOUT_TENSORFLOW, isolated, wait_until
from tests.support.processes import (
    alive,
    descriptors_like_ours,
    drop_garbage,
    helpers,
    short_of_memory,
)
from tfalloc_magic.gpus import locks

CELLS = int(os.environ.get("TFALLOC_SOAK_CELLS", 25))
SEED = int(os.environ.get("TFALLOC_SOAK_SEED", 0))
SHARE = "gpu=0 mem=2GB"

SETUP = """
    import atexit, os, pathlib, resource, subprocess, threading, time, numpy as np
    KERNEL = os.getpid()
    def pause(phase, wanted):
        if phase == wanted:
            pathlib.Path("reached").touch()
            while not os.path.exists("go"): time.sleep(0.005)
    class Gate:
        "Holds a return up at one of its phases."
        phase = None
        def __getstate__(self):
            if os.getpid() != KERNEL: pause("packing", self.phase)
            return {"phase": self.phase, "is_new": getattr(self, "is_new", False)}
        def __setstate__(self, state):
            here = "building" if state["is_new"] else "updating"
            if os.getpid() == KERNEL: pause(here, state["phase"])
            self.phase = None
    def limit(kind, value):
        resource.setrlimit(kind, (value, resource.getrlimit(kind)[1]))
    count, big, state, gate = 0, np.zeros(4 << 20), {"count": 0}, Gate()
"""
TAKE_GPU = {
    False: f"def take(): {hold(4)}",
    True: "def take():\n    import tensorflow as tf\n"
    "    tf.raw_ops.Empty(shape=[1 << 20], dtype=tf.float32, init=False)",
}
# Ctrl-C may land between any two statements, so one statement makes all the changes.
STEP = "take()\ncount, big, state['count'] = count + 1, big + 1, count + 1\nprint('done')\n"
CELL = "subprocess.Popen(['sleep', '300'], start_new_session=True)\n" + STEP
PAUSES = {
    "packing": "gate.phase = 'packing'",
    "building": "extra = Gate(); extra.phase, extra.is_new = 'building', True",
    "updating": "gate.phase = 'updating'",
    "exiting": "atexit.register(pause, 'exiting', 'exiting');",
}


class Soak:
    """A notebook under faults. Each of its cells makes one step in three variables."""

    def __init__(self, kernel, machine, folder, with_tensorflow):
        self.kernel, self.machine, self.folder = kernel, machine, folder
        self.chance, self.outcomes = random.Random(SEED), Counter()
        self._take_gpu = TAKE_GPU[with_tensorflow]
        self.set_up()

    def set_up(self):
        kernel = self.kernel
        kernel.ok(SETUP), kernel.ok(self._take_gpu)
        kernel.isolated("take()", f"{SHARE} keep")
        assert self.reservations() and self.machine.usage(0), "a leak would go unseen"
        kernel.isolated(CELL, SHARE)
        began = time.monotonic()
        kernel.isolated(CELL, SHARE)
        self.duration, self.count = time.monotonic() - began, 2
        self.descriptors = descriptors_like_ours(kernel.pid)
        self.memory = self.kernels_memory()

    def kernels_memory(self):
        """Returns the kernel's private memory, and the size of the transfers that it has mapped."""
        drop_garbage(self.kernel)
        maps = psutil.Process(self.kernel.pid).memory_maps()
        return sum(part.size if "memfd:" in part.path else part.anonymous for part in maps)

    def reservations(self):
        """Returns the records of the machine's reservations, in any state."""
        with mock.patch.dict(os.environ, _TFALLOC_LOCKS=str(self.machine.locks)):
            return list(locks.read())

    def sleepers(self):
        """Yields the `sleep` commands that the cells started, wherever their parent is now."""
        ledger = str(self.machine.ledger)
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.name() == "sleep" and process.environ().get("GPUSIM_DIR") == ledger:
                    yield process

    def leftovers(self):
        """Returns all that cells have left, but for the supervisor, the template and one spare."""
        found = {
            "processes": psutil.Process(self.kernel.pid).children(recursive=True)[3:],
            "sleepers": [*self.sleepers()],
            "reservations": self.reservations(),
            "GPU memory": self.machine.usage(0),
            "files": [*(self.folder / "tmp").iterdir()],
        }
        return {kind: things for kind, things in found.items() if things}

    def check(self, fault, may_be_lost=False):
        """Checks that the step counts in all variables or in none, and that nothing is left."""
        now, *others = self.kernel.eval("(count, state['count'], int(big.min()), int(big.max()))")
        assert others == [now] * 3, f"{fault}: the variables disagree"
        assert now - self.count in ((0, 1) if may_be_lost else (1,)), f"{fault}: lost"
        self.outcomes[now - self.count] += 1
        self.count = now
        with suppress(AssertionError):
            wait_until(lambda: not self.leftovers(), timeout=10)
        assert not self.leftovers(), fault

    def check_the_kernel(self):
        with suppress(AssertionError):
            wait_until(lambda: descriptors_like_ours(self.kernel.pid) <= self.descriptors, 10)
        assert descriptors_like_ours(self.kernel.pid) <= self.descriptors, "descriptors have leaked"
        # Each cell moves 32 MiB each way, so even a rare leak would pass this bound.
        assert self.kernels_memory() - self.memory < 64 << 20, "memory has leaked"

    def start(self, code, settings=""):
        running = self.kernel.start(isolated(code, f"{SHARE} {settings}"))
        # Any earlier, an interrupt would land in ipykernel, which then sends no reply.
        return self.kernel.read_until(running, lambda r: r.of("execute_input"))

    def end(self, running):
        self.kernel.read_until(running, lambda r: {"execution_state": "idle"} in r.of("status"))

    def none(self):
        self.kernel.isolated(CELL, SHARE)
        self.check("none")

    def at_random(self, fault):
        """Interrupts the kernel, or kills the process that the fault names, at any moment."""
        running = self.start(CELL)
        time.sleep(0.02 + self.chance.random() * self.duration * 1.1)
        for _ in range({"interrupt": 1, "interrupts": 2}.get(fault, 0)):
            self.kernel.interrupt()
            time.sleep(self.chance.random() * 0.06)
        _, templates, workers = helpers(self.kernel.pid)
        with suppress(psutil.NoSuchProcess):
            workers.sort(key=lambda process: (process.create_time(), process.pid))
            victims = {"worker": workers[:1], "spare": workers[-1:], "template": templates}
            for victim in victims.get(fault, []):
                victim.send_signal(signal.SIGKILL)
        self.end(running)
        before, told = self.count, "as they were" in running.error
        self.check(fault, may_be_lost=told or "done" not in running.stdout)
        if not fault.startswith("interrupt"):  # One that lands in IPython itself shows no error.
            assert self.count > before or running.error, f"{fault}: a silent failure"
        assert not (told and self.count > before), f"{fault}: a false report"
        if told and fault.startswith("interrupt") and "done" in running.stdout:
            assert "Interrupt again" in running.stderr, f"{fault}: lost without a warning"
        if fault == "template":
            self.none()

    def in_phase(self, phase):
        """Interrupts a return, and then lets it go on, interrupts again, or leaves it stuck."""
        for name in ("reached", "go"):
            (self.folder / name).unlink(missing_ok=True)
        running = self.start(CELL + PAUSES[phase])
        wait_until((self.folder / "reached").exists)
        self.kernel.interrupt()
        self.kernel.read_until(running, lambda r: "Interrupt again" in r.stderr or r.error, 20)
        assert "Interrupt again" in running.stderr, f"{phase}: no warning"
        then = self.chance.choice(["go", "again"] + ["stuck"] * (phase != "exiting"))
        if then == "go":
            (self.folder / "go").touch()
        elif then == "again":
            self.kernel.interrupt()
        self.end(running)
        (self.folder / "go").touch()
        if then == "stuck":
            named = "extra stays parked" if phase == "building" else "gate could not be brought"
            assert named in running.stderr, running.text
        self.kernel.ok("%tfalloc release\ngate, extra = Gate(), None")
        self.check(f"{phase}, {then}", may_be_lost=(phase, then) == ("packing", "again"))

    def at_limit(self, fault):
        """Leaves no room for `big`, which must wait in the worker until there is."""
        kinds = {"file size": "resource.RLIMIT_FSIZE", "descriptors": "resource.RLIMIT_NOFILE"}
        kind = kinds.get(fault)
        drop_garbage(self.kernel)
        with nullcontext() if kind else short_of_memory(self.kernel.pid, 48 << 20):
            code = f"usual = resource.getrlimit({kind})[0]; limit({kind}, 8)" if kind else ""
            result = self.kernel.isolated(CELL + code, SHARE)
        assert "big could not be brought back" in result.stderr, f"{fault}: {result.text}"
        assert self.kernel.eval("count") == self.count + 1, f"{fault}: it cost another value"
        assert self.machine.usage(0), f"{fault}: the worker has gone"
        self.kernel.ok(isolated(f"limit({kind}, usual)") if kind else "%tfalloc release")
        self.check(fault)

    def idle(self):
        """Has the timer run out while a thread waits to do the cell's step."""
        (self.folder / "go").unlink(missing_ok=True)
        work = "pause(1, 1); count, big, state['count'] = count + 1, big + 1, count + 1"
        code = (
            f"take()\ndef work():\n    global count, big\n    {work}\n"
            "threading.Thread(target=work).start(); print(os.getpid())"
        )
        pid = int(self.kernel.isolated(code, f"{SHARE} keep idle=0.05s").stdout)
        time.sleep(self.chance.random() * 0.3)
        (self.folder / "go").touch()
        wait_until(lambda: not alive(pid))
        self.check("idle")

    def restart(self):
        """Restarts the kernel while a kept worker has rows in a buffer, and an exit handler."""
        self.check_the_kernel()
        (self.folder / "handled").unlink(missing_ok=True)
        code = "rows = open('rows', 'w'); rows.write('row\\n' * 100)\n"
        self.kernel.isolated(CELL + code + "atexit.register(open, 'handled', 'w')", f"{SHARE} keep")
        self.kernel.manager.restart_kernel()
        self.kernel.pid = self.kernel.manager.provisioner.pid
        self.kernel.client.wait_for_ready(timeout=120)
        wait_until(lambda: not self.machine.usage(0))
        assert (self.folder / "rows").read_text() == "row\n" * 100, "restart: rows are lost"
        assert (self.folder / "handled").exists(), "restart: no exit handler ran"
        self.kernel.ok("%load_ext tfalloc_magic")
        self.set_up()

    def faults(self, with_tensorflow):
        """Returns each fault with its weight. A new template would cost TensorFlow's import."""
        weights = {"worker": 15, "spare": 5, "interrupt": 15, "interrupts": 10}
        faults = {partial(self.at_random, name): weight for name, weight in weights.items()}
        faults[self.none] = 5
        if not with_tensorflow:
            faults |= {partial(self.in_phase, phase): 6 for phase in PAUSES}
            limits = ("kernel's memory", "file size", "descriptors")
            faults |= {partial(self.at_limit, name): 5 for name in limits}
            faults |= {self.idle: 7, partial(self.at_random, "template"): 3, self.restart: 1}
        return faults


@pytest.mark.timeout(300 + 5 * CELLS)
@pytest.mark.parametrize("with_tensorflow", [False, True], ids=["bare", "tensorflow"])
def test_soak(new_machine, new_kernel, tmp_path, with_tensorflow):
    machine, cells = new_machine(), CELLS // 5 if with_tensorflow else CELLS
    (tmp_path / "tmp").mkdir()
    env = {**machine.env, "TMPDIR": tmp_path / "tmp"}
    kernel = new_kernel(env=env if with_tensorflow else env | WITHOUT_TENSORFLOW)
    soak = Soak(kernel, machine, tmp_path, with_tensorflow)

    faults = soak.faults(with_tensorflow)  # Each comes at least once.
    plan = [*faults, *soak.chance.choices([*faults], [*faults.values()], k=cells - len(faults))]
    soak.chance.shuffle(plan)
    for fault in plan:
        fault()
    soak.none()
    soak.check_the_kernel()
    print(f"{soak.outcomes[1]} steps counted, and {soak.outcomes[0]} were reported as not done")
