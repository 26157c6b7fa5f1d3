"""Containers that share a simulated GPU and the driver's library, and nothing else.

TFALLOC_SOAK_SECONDS=600 gives the long run of the last test.
"""

import os
import pickle
import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

from tests.gpusim.driver import Driver, hold, write
from tests.shares.test_one_budget import JOIN, TOY
from tests.support.containers import Hub
from tests.support.kernels import environment, wait_until
from tests.support.probe import Probe
from tests.support.scripts import PRELUDE
from tests.support.turns import take_turns
from tests.suspension.notebooks import FRAMEWORK, STATE
from tfalloc_magic.monitor.view_model import View
from tfalloc_magic.system.units import GIB, MIB

CLAIMS = """
import threading
from tfalloc_magic import TfallocError
from tfalloc_magic.shares.claims import ShareRequest
from tfalloc_magic.shares.machine import read_machine
claims = []
def claim(line):
    try:
        claims.append(ShareRequest(parse(line), os.getpid()).wait(lambda text: None))
    except TfallocError as error:
        return str(error)
def queue(line):
    threading.Thread(target=claim, args=[f"{line} wait=5m"], daemon=True).start()
def room():
    return next(iter(read_machine().rooms().values())).size >> 20
"""


@pytest.fixture
def hub(new_machine, tmp_path):
    with closing(Hub(new_machine("16384", GPUSIM_DRIVER="580"), tmp_path)) as hub:
        yield hub


@pytest.fixture
def enter(hub):
    """Starts a process that evaluates what it is sent, in a container."""

    def start(container):
        probe = stack.enter_context(Probe(container.env, container.python))
        probe.run(PRELUDE + CLAIMS + TOY)
        return probe

    with ExitStack() as stack:
        yield start


def card(probe):
    return probe.snapshot().cards[0]


def test_containers_with_equal_pids_count_each_others_shares_and_show_them(hub, enter):
    anns = hub.container("ann")
    ann, bob = enter(anns), enter(hub.container("bob", uid=65534))
    pid = ann.eval("os.getpid()")
    assert (bob.eval("os.getpid()"), bob.eval("os.getuid()")) == (pid, 65534)
    ann.run("tfalloc('mem=12GB'); toy.take(5000)")
    refusal = bob.eval("claim('mem=12GB')")
    assert "ann (in another container) has reserved 12 GiB" in refusal
    wait_until(lambda: bob.eval("room()") == 4096)

    bob.run("queue('mem=12GB')")
    (waiter,) = wait_until(lambda: card(ann).waiting)
    assert (waiter.user, waiter.share, waiter.place) == ("bob", 12 * GIB, 1)
    assert waiter.container and waiter.waits_for == (str(pid),)
    assert waiter.waiting_since == pytest.approx(time.time(), abs=60)
    seen = bob.snapshot()
    ((holder,), (own,)) = seen.cards[0].processes, seen.cards[0].waiting
    assert (holder.user, holder.memory, holder.share) == ("ann", 5500 * MIB, 12 * GIB)
    assert (seen.cards[0].unattributed, seen.cards[0].room) == (0, 4 * GIB)
    assert (own.container, own.user, own.waits_for) == (None, "bob", (holder.key,))
    assert next(View(pickle.loads(pickle.dumps(seen))).rows()).cells["Owner"] == "another container"

    anns.kill()
    wait_until(lambda: bob.eval("len(claims)"))


def test_a_sweep_does_not_take_the_next_place_from_another_user(hub, enter):
    ann, bob = enter(hub.container("ann")), enter(hub.container("bob"))
    ann.run("for _ in range(8): queue('frac=0.25')")
    wait_until(lambda: len(card(bob).waiting) == 4 and ann.eval("len(claims)") == 4)
    bob.run("queue('frac=0.25')")
    wait_until(lambda: [p.user for p in card(ann).waiting] == ["bob", *["ann"] * 4])
    ann.run("claims[0].release()")
    wait_until(lambda: bob.eval("len(claims)"))
    assert ann.eval("len(claims)") == 4


def test_a_workers_use_is_known_where_the_driver_lists_the_hosts_pids(hub, enter):
    Driver(hub.machine).list_host_pids()
    anns = hub.container("ann")
    kernel, worker, bob = enter(anns), enter(anns), enter(hub.container("bob"))
    kernel.run(f"claim('mem=8GB'); claims[0].assign({worker.eval('os.getpid()')})")
    plan = kernel.eval("claims[0].plan.to_json()")
    worker.run(
        "from tfalloc_magic.shares.plan import Plan\n"
        f"start_as_worker(Plan.from_json({plan!r}), parse('mem=8GB')); toy.take(6000)"
    )
    wait_until(lambda: kernel.eval("room()") == bob.eval("room()") == 8192)
    assert [(p.user, p.memory) for p in card(bob).processes] == [("ann", 6500 * MIB)]


def test_a_command_that_is_not_python_has_its_use_told_and_leaves_nothing_behind(hub, enter):
    anns, bob = hub.container("ann"), enter(hub.container("bob"))
    program = anns.folder / "train.py"
    program.write_text(f"{JOIN}{TOY}\ntoy.take(5000); print(flush=True); input()")
    script = f"sleep 600 >/dev/null & {sys.executable} {program}; :"
    words = [
        anns.python,
        "-m",
        "tfalloc_magic",
        "run",
        "mem=8GB",
        "cap=all",
        "--",
        "sh",
        "-c",
        script,
    ]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(words, env=environment(anns.env), **pipes) as command:
        assert command.stdout.readline()
        wait_until(lambda: bob.eval("room()") == 8192)
        command.communicate(b"\n")
    wait_until(lambda: bob.eval("room()") == 16384)


def test_two_containers_take_turns(hub):
    with hub.container("ann").kernel() as ann, hub.container("bob", 65534).kernel() as bob:
        take_turns(ann, bob, mib=8192)


# All that is left of the share. That can fail only if the GPU is overbooked.
FILL_THE_SHARE = """
_more = _c.c_void_p(); _cuda.cuCtxSetCurrent(_context)
assert not _cuda.cuMemAlloc_v2(_c.byref(_more), _c.c_size_t({mib} << 20)), "overbooked"
__import__("time").sleep(0.2); _cuda.cuMemFree_v2(_more)
"""


def test_eight_kernels_in_four_containers_take_turns_while_some_are_killed(hub):
    seconds = float(os.environ.get("TFALLOC_SOAK_SECONDS", "20"))
    containers = [hub.container(user, 65534 * (n % 2)) for n, user in enumerate("abcd")]
    end = time.monotonic() + seconds

    def work(number):
        """Returns how long each of one notebook's turns took, and how often it was killed."""
        dice, waits, kills = random.Random(number), [], 0
        share = 1024 * (5, 5, 7, 9)[number // 2]
        turn = f"assert predict() == {STATE!r}\n{FILL_THE_SHARE.format(mib=share - 3600)}"
        while not waits or time.monotonic() < end:
            with containers[number % 4].kernel() as kernel:
                kernel.ok(f"%tfalloc mem={share}MiB suspend=demand wait=5m")
                kernel.ok(f"{TOY}\ntoy.start()\n{hold(3000)}\n{write(STATE)}\n{FRAMEWORK}")
                killed_at = time.monotonic() + dice.expovariate(1 / min(120, 2 * seconds))
                while not waits or time.monotonic() < min(end, killed_at):
                    began = time.monotonic()
                    kernel.ok(turn, timeout=90)  # A longer wait is starvation.
                    waits.append(time.monotonic() - began)
                    time.sleep(dice.uniform(1, 4))
                if time.monotonic() < end:  # It dies as it queues, is restored or computes.
                    kernel.start(turn)
                    time.sleep(dice.uniform(0, 1))
                    kills += 1
        return waits, kills

    with ThreadPoolExecutor(8) as pool:
        for number, (waits, kills) in enumerate(pool.map(work, range(8))):
            print(f"{number}: {len(waits)} turns, the longest {max(waits):.1f} s; {kills} kills")
    calls = [line.split() for line in (hub.machine.ledger / "calls").read_text().splitlines()]
    restores = [code for _, call, code in calls if call.endswith("Restore")]
    assert "0" in restores and "2" not in restores  # 2 is out of memory, which loses the state.
