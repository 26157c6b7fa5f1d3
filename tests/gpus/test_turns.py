"""The rules of the queue, on a machine that exists only as numbers. Sizes are GiB."""

import itertools
import math
import random
from dataclasses import dataclass, replace

import pytest

from tfalloc_magic.gpus import turns
from tfalloc_magic.gpus.model import Card
from tfalloc_magic.gpus.reservations import Reservation
from tfalloc_magic.gpus.room import Asker, size_on
from tfalloc_magic.system.units import GIB

GPU = "GPU-a"


@dataclass(eq=False)
class Job:
    """One request, which waits and is served as `ShareRequest` has it."""

    entry: Reservation
    standing: turns.Standing
    is_served: bool = False


class Machine:
    def __init__(self, outside=0, quota=math.inf):
        self.outside, self.quota, self.jobs, self.signs = outside, quota * GIB, [], []
        self.now, self._numbers = 0, itertools.count(1)

    @property
    def card(self):
        return Card(0, GPU, "X", 16 * GIB, self.outside * GIB, (16 - self.outside) * GIB)

    def table(self, but=None):
        return [job.entry for job in self.jobs if job is not but] + self.signs

    def ask(self, user, gib, kernel=None):
        number = next(self._numbers)
        owner = kernel.entry.pid if kernel else 0
        entry = Reservation(number, GPU, gib * GIB, "waiting", owner, number, user=user)
        self.jobs.append(job := Job(entry, turns.Standing(entry)))
        self.look(job)
        return job

    def look(self, job):
        table, size, cards = self.table(but=job), job.entry.size, [self.card]
        asker = Asker(job.entry.pid, lender=job.entry.owner)
        has = min(size, size_on(self.card, table, asker) - size_on(self.card, table, Asker()))
        job.standing.ask(size, {GPU: size - has}, 1)
        request = job.standing.look(table, self.quota)
        job.is_served = size <= turns.rooms(cards, table, asker, request)[GPU].size
        waiting = replace(job.standing.judge(cards, table, self.now), used=has)
        job.entry = replace(job.entry, state="granted", used=0) if job.is_served else waiting

    def settle(self, dice=None):
        """Lets all that wait look, in any order, until nothing changes."""
        before = None
        while before != (before := self.table()):
            waiting = [job for job in self.jobs if not job.is_served]
            for job in dice.sample(waiting, len(waiting)) if dice else reversed(waiting):
                self.look(job)

    def end(self, job):
        self.jobs.remove(job)
        self.settle()

    def rest(self, *jobs):
        for job in jobs:
            self.signs.append(replace(job.entry, state="yielding", ticket=next(self._numbers)))

    def giving_way(self):
        asked = (
            j for j in self.jobs if turns.should_give_way(j.entry.pid, [self.card], self.table())
        )
        return list(asked)


@pytest.mark.parametrize("gib", [4, 16])
def test_the_next_place_goes_to_the_user_who_holds_least_and_then_to_the_oldest(gib):
    machine = Machine()
    sweep = [machine.ask("ann", gib) for _ in range(8)]
    cell = machine.ask("bob", gib)
    machine.end(sweep[0])
    assert cell.is_served
    machine.end(cell)
    assert [job.is_served for job in sweep[1:]] == [n <= 16 // gib for n in range(1, 8)]


@pytest.mark.parametrize(("large", "may_pass"), [(8, True), (14, False)])
def test_a_small_request_passes_a_large_one_only_if_that_cannot_delay_it(large, may_pass):
    machine = Machine()
    holder, waiter = machine.ask("ann", 11), machine.ask("bob", large)
    assert machine.ask("cy", 3).is_served == may_pass
    machine.end(holder)
    assert waiter.is_served


def test_a_request_for_more_than_an_outside_job_leaves_holds_up_nobody():
    machine = Machine(outside=6)
    holder, waiter = machine.ask("bob", 1), machine.ask("ann", 12)
    machine.rest(holder)
    assert machine.giving_way() == [] and machine.ask("cy", 9).is_served
    machine.outside = 0
    machine.settle()
    assert not machine.ask("di", 5).is_served  # Now there is hope, and so a queue.
    machine.end(machine.jobs[2])
    assert waiter.is_served


def test_memory_that_an_ended_holder_has_not_freed_yet_lets_nobody_pass():
    machine = Machine()
    holder, _, small = machine.ask("ann", 11), machine.ask("bob", 14), machine.ask("cy", 3)
    machine.outside = 11
    machine.end(holder)
    assert not small.is_served


def test_a_kernels_worker_is_not_held_up_by_one_who_waits_for_the_kernel():
    machine = Machine()
    kernel = machine.ask("bob", 6)
    assert not machine.ask("ann", 14).is_served
    assert machine.ask("bob", 9, kernel).is_served and not machine.ask("cy", 3).is_served


def test_kernels_that_all_wait_for_workers_do_not_wait_for_each_other():
    machine = Machine()
    kernels = [machine.ask(user, 4) for user in "abc"]
    workers = [
        machine.ask(k.entry.user, gib, k) for k, gib in zip(kernels, (12, 7, 7), strict=True)
    ]
    machine.settle()
    assert [worker.is_served for worker in workers] in ([False, True, False], [False, False, True])


def test_no_more_idle_holders_give_way_than_it_takes_and_the_longest_idle_first():
    machine = Machine()
    small, first, second, busy = (machine.ask("ann", gib) for gib in (1, 5, 5, 5))
    machine.rest(small, first, second)
    machine.ask("bob", 12)
    assert machine.giving_way() == []  # It needs the busy one too.
    machine.ask("cy", 5)
    assert machine.giving_way() == []  # That would delay the older request.
    machine.jobs.pop(-2)
    assert machine.giving_way() == [first] and busy.is_served


def test_a_quota_binds_only_while_others_wait():
    machine = Machine(quota=8)
    sweep = [machine.ask("ann", 2) for _ in range(5)]
    assert all(job.is_served for job in sweep)
    cell, more = machine.ask("bob", 7), machine.ask("ann", 1)
    assert not more.is_served  # Without a quota it could pass, at no cost to the other.
    machine.end(sweep[0])
    assert cell.is_served and more.is_served


@pytest.mark.parametrize("seed", range(8))
def test_nobody_is_overbooked_or_starved_under_endless_load(seed):
    dice = random.Random(seed)
    machine = Machine(dice.choice([0, 0, 3]), dice.choice([math.inf, math.inf, 13]))
    sizes = {"sweep": [dice.choice([1, 2, 4])], "large": [9, 13], "mixed": [1, 3, 6], "one": [5]}
    at_once = {"sweep": 6, "large": 1, "mixed": 3, "one": 1}
    asked_at, ends_at = {}, {}
    if dice.random() < 0.5:  # This one can never be served, and must not matter.
        machine.outside = 3
        asked_at[machine.ask("mixed", 15)] = math.inf
    for machine.now in range(100):
        for job in [job for job, end in ends_at.items() if end == machine.now]:
            machine.jobs.remove(job)
        for user in dice.sample(list(sizes), 4):
            for _ in range(at_once[user] - sum(job.entry.user == user for job in machine.jobs)):
                asked_at[machine.ask(user, dice.choice(sizes[user]))] = machine.now
        machine.settle(dice)
        served = [job for job in machine.jobs if job.is_served]
        assert 0 < sum(job.entry.size for job in served) <= (16 - machine.outside) * GIB
        for job in machine.jobs:
            if job.is_served:
                ends_at.setdefault(job, machine.now + dice.randint(1, 3))
            else:
                assert machine.now - asked_at[job] < 50, job.entry
