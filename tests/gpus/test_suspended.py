"""How a snapshot lists suspended processes, and the work that a kept worker waits for."""

from dataclasses import fields

import pytest

from tests.gpusim.driver import holder, uuid
from tfalloc_magic.gpus.model import Card, Process
from tfalloc_magic.system.units import GIB, MIB

pytestmark = pytest.mark.core

POST = f"""
import os
from tfalloc_magic.gpus.registry import Label, Posting, Reservation
me, parent = os.getpid(), os.getppid()
def post(state, pid=me, size={GIB}, owner=0):
    return Posting(Reservation(pid, {uuid(0)!r}, size, state, owner))
"""


def listings(card):
    lists = ("processes", "reserved", "waiting", "suspended")
    return [(name, p.pid, p.suspended) for name in lists for p in getattr(card, name)]


def test_a_suspended_process_is_listed_with_its_host_memory_and_the_room_it_needs(probe):
    probe.run(POST + f"data = b'x' * {100 * MIB}; posted = post('suspended')")
    first, second = probe.snapshot().cards
    (process,) = first.suspended
    assert (process.pid, process.share, process.memory) == (probe.pid, GIB, None)
    assert process.host_memory > 100 * MIB
    assert (listings(first), listings(second)) == ([("suspended", probe.pid, True)], [])


@pytest.mark.parametrize(("state", "where"), [("waiting", "waiting"), ("granted", "reserved")])
def test_one_that_has_begun_to_resume_is_listed_once(probe, state, where):
    probe.run(POST + f"posted = post('suspended'), post({state!r})")
    assert listings(probe.snapshot().cards[0]) == [(where, probe.pid, True)]


@pytest.mark.parametrize("state", ["suspended", "yielding"])
def test_one_that_is_still_on_the_gpu_is_an_ordinary_holder(machine, probe, state):
    with holder(machine, 100, then=POST + f"posted = post({state!r})") as process:
        card = probe.snapshot().cards[0]
    assert (listings(card), card.processes[0].share) == ([("processes", process.pid, False)], None)


def test_a_kept_worker_says_what_it_waits_for(machine, probe):
    label = "posted = Posting(Label(me, 'kept', parent, waiting_for='thread fit'))"
    with holder(machine, 100, then=POST + label):
        assert probe.snapshot().cards[0].processes[0].waiting_for == "thread fit"


def test_the_fields_of_the_first_release_keep_their_positions():
    assert [field.name for field in fields(Process)].index("unknown") == 12
    assert [field.name for field in fields(Card)].index("unknown") == 16
