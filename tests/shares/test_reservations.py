"""Reservations between real processes."""

import signal
from collections import Counter
from contextlib import ExitStack, contextmanager

import pytest

from tests.gpusim.driver import holder
from tests.support.scripts import run, script, start

CLAIM = script("""
    from tfalloc_magic import TfallocError
    from tfalloc_magic.shares.claims import ShareRequest
    from tfalloc_magic.shares.machine import read_machine
    read_machine()
    print("ready", flush=True)
    input()
    try:
        say = lambda text: print(repr(text), flush=True)
        claim = ShareRequest(parse(sys.argv[1])).wait(say)
        print(claim.plan.grants[0].label, flush=True)
    except TfallocError as error:
        print("refused", repr(str(error)), flush=True)
    sys.stdin.read()
""")


@contextmanager
def claimers(machine, *lines):
    """Processes that each claim when they are sent a line."""
    with ExitStack() as stack:
        processes = [stack.enter_context(start(["-c", CLAIM, line], machine.env)) for line in lines]
        for process in processes:
            stack.callback(process.kill)
        assert [process.stdout.readline() for process in processes] == ["ready\n"] * len(lines)
        yield processes


def go(process):
    print(file=process.stdin, flush=True)


def ask(process):
    go(process)
    return process.stdout.readline()


def outcome(process):
    """Passes over what is said while waiting, which is in quotes."""
    return next(line for line in process.stdout if line[0] not in "'\"")


def race(machine, line):
    with claimers(machine, *[line] * 16) as processes:
        for process in processes:
            go(process)
        return Counter(outcome(process)[:5] for process in processes)


def test_sixteen_at_once_fill_the_gpus_and_never_overbook(new_machine):
    assert race(new_machine(), "gpu=auto mem=4GB") == {"GPU 0": 4, "GPU 1": 6, "refus": 6}


def test_a_process_that_sits_on_the_turn_neither_blocks_nor_causes_overbooking(new_machine):
    machine = new_machine()
    sit = "from tfalloc_magic.gpus import registry\nturn = registry.turn(); turn.__enter__()"
    with holder(machine, 1, then=sit):
        outcomes = race(machine, "gpu=1 mem=4GB")
    assert 1 <= outcomes["GPU 1"] <= 6 and outcomes["GPU 1"] + outcomes["refus"] == 16


def test_with_no_share_auto_still_spreads_out(new_machine):
    with claimers(new_machine("8192,8192"), "gpu=auto", "gpu=auto") as (first, second):
        assert (ask(first), ask(second)) == ("GPU 0\n", "GPU 1\n")


@pytest.mark.core
def test_waiters_are_served_in_order_when_holders_are_killed(new_machine):
    lines = ["frac=0.7", "frac=0.9 wait=2m", "frac=0.2 wait=2m", "frac=0.2"]
    with claimers(new_machine("16384"), *lines) as (first, large, small, impatient):
        assert ask(first) == "GPU 0\n"
        waiting = ask(large)
        assert "Waiting up to 2 min for 14.4 GiB on GPU 0" in waiting
        assert f"pid {first.pid}" in waiting and "has reserved 11.2 GiB" in waiting
        assert "ahead in the queue" in ask(small)
        assert "ahead in the queue" in ask(impatient)
        first.kill()
        assert outcome(large) == "GPU 0\n"
        large.kill()
        assert outcome(small) == "GPU 0\n"


def test_a_moments_use_may_skip_the_queue(new_machine):
    source = """
        from tests.gpusim.driver import uuid
        from tfalloc_magic.gpus.registry import Posting, Reservation
        from tfalloc_magic.shares.claims import RoomRequest
        ahead = Posting(Reservation(1, uuid(0), 16 << 30, "waiting"))
        for skips in (False, True):
            tell(RoomRequest(parse(""), skips_queue=skips).machine().rooms()[uuid(0)].size >> 30)
    """
    assert run(source, new_machine().env).told == [0, 16]


def test_a_stopped_waiter_loses_its_place(new_machine):
    lines = ["frac=0.7", "frac=0.9 wait=5m", "frac=0.2 wait=2m"]
    with claimers(new_machine("16384"), *lines) as (first, stopped, small):
        assert ask(first) == "GPU 0\n" and "Waiting" in ask(stopped)
        stopped.send_signal(signal.SIGSTOP)
        go(small)
        assert outcome(small) == "GPU 0\n"


def test_a_wait_ends_at_its_limit_or_on_an_interrupt(new_machine):
    source = """
        import signal
        from tfalloc_magic import TfallocError
        from tfalloc_magic.gpus import registry
        seen = []
        waits = [
            ("0.3", print, bool),
            ("5m", seen.append, lambda: bool(seen)),
            ("5m", lambda text: signal.raise_signal(signal.SIGINT), bool),
        ]
        signal.signal(signal.SIGINT, signal.default_int_handler)
        for wait, on_wait, cancelled in waits:
            try:
                settings = parse(f"gpu=0 frac=0.5 wait={wait}")
                this_process.hold.claim_for_worker(settings, on_wait=on_wait, cancelled=cancelled)
            except (TfallocError, KeyboardInterrupt) as error:
                posted = registry.read(registry.Reservation)
                tell([type(error).__name__, str(error)[:12], len(posted)])
    """
    machine = new_machine()
    with holder(machine, 10000):
        told = run(source, machine.env).told
    assert told == [["ShareError", "Waited 0.3 s", 0], *[["KeyboardInterrupt", "", 0]] * 2]


def test_threads_of_one_process_share_its_hold_and_never_overbook(new_machine):
    source = """
        from concurrent.futures import ThreadPoolExecutor
        from tfalloc_magic import TfallocError
        from tfalloc_magic.gpus import registry
        tfalloc("gpu=0 frac=0.9")
        def claim(_):
            settings = parse("gpu=0 mem=4GB")
            try:
                return this_process.hold.claim_for_worker(settings, on_wait=print, cancelled=bool)
            except TfallocError:
                return None
        granted = [c for c in ThreadPoolExecutor(8).map(claim, range(8)) if c]
        granted[0].assign(123)
        posted = registry.read(registry.Reservation)
        tell([len(granted), sorted(r.pid == 123 for r in posted if r.owner)])
        for c in granted:
            c.release()
        tell(len(registry.read(registry.Reservation)))
    """
    assert run(source, new_machine().env).told == [[4, [False, False, False, True]], 1]


def test_a_forked_child_does_not_keep_a_reservation_alive(new_machine):
    source = """
        from tfalloc_magic.gpus import registry
        from tests.support.kernels import wait_until
        tfalloc("gpu=0 frac=0.5")
        parent = os.getpid()
        if os.fork():
            os._exit(0)
        # The parent's last thread may close its files after the child has a new parent.
        wait_until(lambda: os.getppid() != parent and not registry.read(registry.Reservation))
        tell(len(registry.read(registry.Reservation)))
    """
    assert run(source, new_machine().env).told == [0]
