"""The table that containers share: what it carries, what it trusts, and what it ignores."""

import fcntl
import os
import random
import time
from contextlib import closing
from dataclasses import asdict

import pytest

from tests.support.scripts import run
from tfalloc_magic.gpus import hardware, locks, reservations
from tfalloc_magic.gpus.model import Card, Snapshot
from tfalloc_magic.gpus.reservations import Posted, Reservation, survey
from tfalloc_magic.gpus.room import Asker, size_on
from tfalloc_magic.system.units import GIB

UUID = "MIG-GPU-01234567-89ab-cdef-0123-456789abcdef/13/0"


def card(used):
    return Card(0, UUID, "X", 16 * GIB, used * GIB, (16 - used) * GIB)


@pytest.fixture(autouse=True)
def driver(tmp_path, monkeypatch):
    """Gives the test a table of its own. `driver(n)` makes the GPU's use n GiB."""

    def use(gib):
        monkeypatch.setattr(hardware, "read", lambda sensors: Snapshot((card(gib),)))

    (tmp_path / "library").touch()
    monkeypatch.setenv("_TFALLOC_LOCKS", str(tmp_path / "library"))
    monkeypatch.setattr(reservations._meter, "start", lambda *_: None)  # The tests post figures.
    use(0)
    return use


def room():
    snapshot, entries = survey()
    return size_on(snapshot.cards[0], entries, Asker()) / GIB


def lock(file, start, length):
    locks._set(file, fcntl.F_RDLCK, start, length)


def test_the_largest_entry_reads_back_whole():
    pid, user = 2**22 - 1, "模型.a-very-long-name@a-university-with-a-long-name.example"
    entry = Reservation(pid, UUID, 1023 * GIB, "waiting", pid - 1, 2**52 - 1, 400 * GIB, user, 5)
    entry = Reservation(**asdict(entry) | {"gpus": 16, "passed": 63, "is_hopeless": True})
    with closing(Posted(entry)):
        assert list(map(asdict, survey()[1])) == [asdict(entry)]
    assert survey()[1] == []


def test_many_entries_come_and_go_in_any_order():
    dice, up = random.Random(1), []
    for number in range(300):
        up.append(Posted(Reservation(number, UUID, GIB, user="x" * dice.randrange(40))))
        if dice.random() < 0.4:
            up.pop(dice.randrange(len(up))).close()
    assert sorted(r.pid for r in survey()[1]) == [posting.entry.pid for posting in up]


def test_a_figure_that_may_have_fallen_is_not_trusted(driver, monkeypatch):
    """A program that reserves nothing holds 4 GiB throughout, so the room is never above 4."""
    with closing(Posted(Reservation(7, UUID, 8 * GIB, container=1))) as posting:
        driver(12)
        assert room() == -4
        posting.renew(8 * GIB, card(12))
        assert room() == 4
        driver(5)  # The holder has trimmed, and has not said so yet.
        assert room() == 4
        later = time.time() + 3
        monkeypatch.setattr(time, "time", lambda: later)  # It is stopped, or blocked.
        assert room() == 3


def test_a_forged_entry_adds_no_room(driver):
    driver(6)
    honest = Reservation(7, UUID, 8 * GIB, container=1)
    with closing(Posted(honest)) as posting:
        posting.renew(2 * GIB, card(6))
        for changes in ({}, {"pid": 8}, {"pid": 8, "owner": 7}, {"size": 0}, {"state": "using"}):
            with closing(Posted(Reservation(**asdict(honest) | changes))) as forged:
                forged.renew(16 * GIB, card(0))
                assert room() <= 4


def test_stray_locks_are_ignored_and_an_entry_that_they_cover_moves(tmp_path):
    dice = random.Random(2)
    with open(tmp_path / "library", "rb") as stray:
        lock(stray, 2**62 - 1, 1)  # Linux names the locks of the oldest owner first.
        with closing(Posted(Reservation(7, UUID, 8 * GIB))) as posting:
            for _ in range(200):
                lock(stray, dice.randrange(2**63 - 2**52), 2 ** dice.randrange(52))
            lock(stray, 0, 2**51)
            posting.renew(0)
            assert (survey()[1], room()) == ([posting.entry], 8)


def test_a_lock_on_the_whole_library_refuses_a_share_and_says_why(new_machine):
    source = """
        import fcntl
        from tfalloc_magic.gpus import locks
        locks._set(library := open(os.environ["_TFALLOC_LOCKS"]), fcntl.F_RDLCK, 0, 0)
        try:
            tfalloc("gpu=0 mem=4GB")
        except Exception as error:
            tell(str(error))
    """
    assert (
        "other programs have locked the driver's library" in run(source, new_machine().env).told[0]
    )


def test_with_no_driver_nothing_is_posted_and_nothing_fails(monkeypatch):
    monkeypatch.delenv("_TFALLOC_LOCKS")
    monkeypatch.setattr(locks, "_library", lambda: None)
    with closing(Posted(Reservation(os.getpid(), UUID, GIB))) as posting:
        posting.renew(0)
        assert (survey()[1], posting.record.is_hidden) == ([], False)
