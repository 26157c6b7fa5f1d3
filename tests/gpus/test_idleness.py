"""Who counts as idle, and since when."""

import time

import pytest

from tests.gpusim.driver import Driver, holder
from tests.support.kernels import wait_until
from tfalloc_magic.gpus.idleness import _advance, _History, _Look

NOTE = """
import os, time
from tfalloc_magic.gpus.registry import Label, Note, Posting
posted = [Posting(Label(os.getpid(), "kernel", 0)), Posting(Note(os.getpid(), {!r}, {}))]
"""
SPIN = """
import sys, threading, time
def spin():
    while True:
        pass
threading.Thread(target=spin, daemon=True).start()
"""


@pytest.fixture(autouse=True)
def unloaded(machine):
    Driver(machine).load(0, 1)


def settled(probe, holder):
    probe.run("from tfalloc_magic.gpus.sampler import settled_snapshot")
    (process,) = probe.eval("settled_snapshot()").cards[0].processes
    assert process.pid == holder.pid
    return process


def idle(probe, holder):
    return wait_until(lambda: (process := settled(probe, holder)).idle_since and process)


def test_a_kernel_is_idle_since_its_last_cell_and_not_while_it_runs_one(machine, probe):
    with holder(machine, 100, then=NOTE.format("idle", 1000.5)) as kernel:
        assert probe.snapshot().cards[0].processes[0].idle_since is None  # It takes two looks.
        Driver(machine).load(0, 90)  # That is someone else's, such as in another container.
        process = idle(probe, kernel)
        assert (process.idle_since, process.idle_at_least) == (1000.5, False)
    with holder(machine, 100, then=NOTE.format("busy", 1000.5)) as kernel:
        assert settled(probe, kernel).idle_since is None


def test_a_thread_at_work_keeps_a_kernel_from_being_idle(machine, probe):
    with holder(machine, 100, then=NOTE.format("idle", 1000.5) + SPIN) as kernel:
        assert wait_until(lambda: settled(probe, kernel).idle_since is None)


def test_a_script_is_idle_from_the_first_look_unless_the_gpu_is_at_work(machine, probe):
    before = time.time()
    with holder(machine, 100) as script:
        process = idle(probe, script)
        assert (process.idle_since > before, process.idle_at_least) == (True, True)
        Driver(machine).load(0, 90)
        assert settled(probe, script).idle_since is None


def test_a_long_pause_keeps_the_idle_time_only_if_nothing_ran_in_it():
    def since(*looks, last_cell=None):
        history = _History((), 0)
        for at, ticks in looks:
            history = _advance(history, _Look(at, ticks, False), last_cell)
        assert history.is_working is False
        return history.quiet_since

    assert since((0, 0), (3600, 50), (3601, 50)) == 0
    assert since((0, 0), (3600, 6000), (3601, 6000)) == 3600  # A minute's job.
    assert since((0, 0), (3600, 6000), (3601, 6000), last_cell=0) == 0  # A live widget.
    reload = [(at, 30) for at in range(3601, 3608)]
    assert since((0, 0), (3600, 0), *reload, last_cell=0) == 0
