"""Cells under kills and interrupts at random moments.

TFALLOC_SOAK_CELLS=1000 makes the long run, and TFALLOC_SOAK_SEED another sequence.
"""

import os
import random
import signal
import time
from collections import Counter
from contextlib import suppress

import psutil
import pytest

from tests.support.kernels import isolated, wait_until
from tests.support.processes import descriptors_like_ours, helpers

CELLS = int(os.environ.get("TFALLOC_SOAK_CELLS", 40))
SEED = int(os.environ.get("TFALLOC_SOAK_SEED", 0))
# A new template costs an import of TensorFlow, so those kills are the rarest.
FAULTS = {"none": 10, "worker": 30, "spare": 10, "interrupt": 30, "interrupts": 18, "template": 2}

# Ctrl-C may land between any two statements, so one statement makes all the changes.
CELL = """
    import subprocess, tensorflow as tf
    subprocess.Popen(["sleep", "300"], start_new_session=True)
    tf.raw_ops.Empty(shape=[1 << 20], dtype=tf.float32, init=False)
    count, big, state["count"] = count + 1, big + 1, count + 1
"""


def strike(fault, kernel, chance):
    """Interrupts the kernel, or kills the process that the fault names."""
    if fault.startswith("interrupt"):
        for _ in range(1 if fault == "interrupt" else 2):
            kernel.interrupt()
            time.sleep(chance.random() * 0.01)
        return
    _, templates, workers = helpers(kernel.pid)
    with suppress(psutil.NoSuchProcess):
        workers.sort(key=lambda process: (process.create_time(), process.pid))
        victims = {"worker": workers[:1], "spare": workers[-1:], "template": templates}
        for victim in victims.get(fault, []):
            victim.send_signal(signal.SIGKILL)


def reservations(machine):
    """Returns the sockets that name a reservation on the machine, in any state."""
    prefix = f"@tfalloc1{machine.env['_TFALLOC_REGISTRY']}/R"
    with open("/proc/net/unix", errors="replace") as sockets:
        return [line for line in sockets if prefix in line]


def sleepers(machine):
    """Yields the `sleep` commands that the cells started, wherever their parent is now."""
    ledger = str(machine.ledger)
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.name() == "sleep" and process.environ().get("GPUSIM_DIR") == ledger:
                yield process


def leftovers(kernel, machine, folder):
    """Returns all that cells have left, but for the supervisor, the template and one spare."""
    descendants = psutil.Process(kernel.pid).children(recursive=True)
    held = [*reservations(machine), *machine.usage(0)]
    return [*descendants[3:], *sleepers(machine), *held, *folder.iterdir()]


@pytest.mark.timeout(300 + 5 * CELLS)
def test_soak(new_machine, new_kernel, tmp_path):
    machine, folder = new_machine(), tmp_path / "tmp"
    folder.mkdir()
    kernel = new_kernel(env={**machine.env, "TMPDIR": folder})
    process, cell = psutil.Process(kernel.pid), isolated(CELL, "gpu=0 mem=2GB")
    kernel.ok("import numpy as np\ncount, big, state = 0, np.zeros(4 << 20), {'count': 0}")
    kernel.isolated("pass", "gpu=0 mem=2GB keep")
    assert reservations(machine), "a leaked reservation would go unseen"
    kernel.ok(cell)
    began = time.monotonic()
    kernel.ok(cell)
    duration = time.monotonic() - began
    count, descriptors, memory = 2, descriptors_like_ours(kernel.pid), process.memory_info().rss

    chance, outcomes = random.Random(SEED), Counter()
    for fault in chance.choices(list(FAULTS), list(FAULTS.values()), k=CELLS):
        # Any earlier, the interrupt would land in ipykernel, which then sends no reply.
        running = kernel.start(cell, stop_on_error=False)
        kernel.read_until(running, lambda r: r.of("execute_input"))
        time.sleep(0.02 + chance.random() * duration * 1.1)
        strike(fault, kernel, chance)
        kernel.read_until(running, lambda r: {"execution_state": "idle"} in r.of("status"))

        now, *others = kernel.eval("(count, state['count'], int(big.min()), int(big.max()))")
        assert others == [now] * 3 and now - count in (0, 1), (fault, running.text)
        if "as they were" in running.error:
            assert now == count, (fault, running.text)
        elif fault in ("none", "worker", "spare", "template") and not running.error:
            assert now == count + 1, (fault, running.text)
        assert not (fault == "none" and running.error), running.text
        outcomes[now - count] += 1
        count = now
        if fault == "template":
            wait_until(lambda: not leftovers(kernel, machine, folder))
            kernel.ok(cell)
            count += 1
        wait_until(lambda: not leftovers(kernel, machine, folder), timeout=10)

    kernel.ok(cell)
    assert outcomes[0] and outcomes[1]
    wait_until(lambda: descriptors_like_ours(kernel.pid) <= descriptors, timeout=10)
    # Each cell moves 32 MiB each way, so even a rare leak would pass this bound.
    assert process.memory_info().rss - memory < 64 << 20
