"""Chooses GPUs, reserves them, and queues when they are taken.

    read the registry and the GPUs -> plan -> post -> read again -> keep, or withdraw

Of two processes that post at once, at least one sees the other on its second look, so a GPU is
never overbooked. Taking turns only saves them the retry. The queue's rules are in `turns`.
"""

import math
import os
import platform
import random
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from typing import Any

from tfalloc_magic.errors import ShareError
from tfalloc_magic.gpus import registry, turns
from tfalloc_magic.gpus.model import Snapshot
from tfalloc_magic.gpus.reservations import SETTLING, Posted, Reservation, ReservationState
from tfalloc_magic.gpus.room import Asker, room_on, size_on
from tfalloc_magic.settings import Settings
from tfalloc_magic.settings.readers import YEAR
from tfalloc_magic.shares import defaults
from tfalloc_magic.shares.limits import host_memory_free
from tfalloc_magic.shares.machine import read_machine
from tfalloc_magic.shares.plan import Plan, check, gpu_kind
from tfalloc_magic.shares.planner import Machine, NotFreeError, make_plan, plan_room
from tfalloc_magic.system.units import GIB, MIB, format_duration

# Seconds between a waiter's looks for room, and between its reports to the user.
_POLL = 0.2
_REPORT = 10.0

YIELD_AFTER = 1.0
"""Seconds for which a process must have been idle before it suspends on demand."""
_SUSPEND_RATE = GIB // 2
"""Bytes a second, well below what was measured, so as to allow for a slow host."""

_TABLE_IS_FULL = (
    "The share cannot be reserved, since other programs have locked the driver's library, "
    "libnvidia-ml.so.1. The command lslocks lists them."
)

_planning = threading.Lock()
"""Lets one thread of this process plan at a time."""


def _new_lock() -> None:
    """Replaces the lock in a forked child, where no thread would ever release it."""
    global _planning
    _planning = threading.Lock()


os.register_at_fork(after_in_child=_new_lock)


class Claim:
    """A plan, and the reservations that keep its memory until `release` or this process's end."""

    def __init__(self, plan: Plan, entries: list[Reservation]) -> None:
        self.plan = plan
        self._lock = threading.Lock()
        self._postings = [Posted(entry) for entry in entries]

    def assign(self, pid: int) -> None:
        """Makes the reservations stand for the process that will use the memory."""
        with self._lock:
            entries = [replace(old.entry, pid=pid) for old in self._postings]
            self._postings = _repost(self._postings, entries)

    def reservations(self) -> list[Reservation]:
        """Returns the reservations that are posted."""
        return [posting.entry for posting in list(self._postings)]

    def is_hidden(self) -> bool:
        """Returns whether others cannot see a reservation, since the table is full."""
        return any(posting.record.is_hidden for posting in self._postings)

    def bequeath(self) -> list[Any]:
        """Lets the reservations survive ``exec``. Returns what `reservations.inherit` takes."""
        return [bequest for posting in self._postings if (bequest := posting.bequeath())]

    def release(self) -> None:
        """Withdraws the reservations. It may be called again."""
        with self._lock:
            self._postings = _repost(self._postings, [])


def _repost(old: list[Posted], entries: list[Reservation]) -> list[Posted]:
    """Returns postings of these entries. They are up before the old go, so that there is no gap."""
    kept = {posting.entry: posting for posting in old}
    new = [kept.get(entry) or Posted(entry) for entry in entries]
    for posting in old:
        if posting not in new:
            posting.close()
    return new


@dataclass
class ShareRequest:
    """One request for a share. `wait` carries it out."""

    settings: Settings
    owner: int = 0
    """The process whose own reservation this one draws on: a worker's kernel, a fork's parent."""
    ignores_workers: bool = False
    """See `Asker.ignores_workers`."""
    mask: str | None = None
    """The GPUs to choose from, if fewer than this process was given."""
    pid: int = field(default_factory=os.getpid)
    """The process that the share is for."""
    own_use: dict[str, int] = field(default_factory=dict)
    """See `Asker.own_use`."""
    workers_part: dict[str, int] = field(default_factory=dict)
    """See `Asker.workers_part`."""
    skips_queue: bool = False
    """For a moment's use of the GPU, without which those in the queue might never be served."""

    def __post_init__(self) -> None:
        self._entry = Reservation(self.pid, "", 0, "waiting", self.owner)
        self._standing = turns.Standing(self._entry)
        self._queued: list[Posted] = []
        self._yield_limit = self._saw_yielder_at = 0.0

    def wait(self, on_wait: Callable[[str], None], cancelled: Callable[[], bool] = bool) -> Claim:
        """Returns the claim, after queueing for as long as the ``wait`` setting allows.

        `on_wait` is told who holds the memory, whenever that changes.
        """
        check(self.settings)
        if gpu_kind(self.settings) == "none":
            return Claim(make_plan(self.settings, Machine(Snapshot())), [])
        patience = self.settings.wait or 0.0
        began, report_at, reported = time.monotonic(), 0.0, ""
        try:
            while not cancelled():
                try:
                    return self._attempt()
                except NotFreeError as error:
                    machine = self._queue(error)
                    limit = max(patience, self._time_to_yield(machine), self._time_to_tell(machine))
                    if time.monotonic() >= began + limit:
                        raise ShareError(self._refusal(error, patience)) from None
                    if time.monotonic() >= report_at:
                        report_at = time.monotonic() + _REPORT
                        holders = self._explain(error).partition("\n")[2]
                        if holders != reported:
                            span = f" up to {format_duration(limit)}" if limit < YEAR else ""
                            on_wait(f"Waiting{span} for {error.wanted}.\n{holders}")
                        reported = holders
                time.sleep(min(_POLL, max(0.0, began + limit - time.monotonic())))
            raise KeyboardInterrupt
        finally:
            self._queued = _repost(self._queued, [])

    def _plan(self, machine: Machine) -> Plan:
        return make_plan(self.settings, machine)

    def _time_to_yield(self, machine: Machine) -> float:
        """Returns the seconds that idle holders need to make room, or 0 if they will not."""
        own, cards = self._standing.request, machine.snapshot.cards
        queue = turns.Queue(cards, machine.reservations, own)
        if any(request is own for request, _ in queue.giving_way()):
            used = sum(card.used or 0 for card in cards if card.uuid in own.needs)
            self._yield_limit = max(
                self._yield_limit, round(YIELD_AFTER + 14 + used / _SUSPEND_RATE)
            )
            self._saw_yielder_at = time.monotonic()
        # An offer is withdrawn a moment before the owner of a worker withdraws its reservation.
        return self._yield_limit if time.monotonic() < self._saw_yielder_at + 1 else 0.0

    def _time_to_tell(self, machine: Machine) -> float:
        """Returns the seconds to wait for others' figures of use, if higher ones would do."""
        is_unlisted = any(r.state == "using" and not r.container for r in machine.reservations)
        hoped = [
            replace(r, used=r.size) if r.state == "granted" and (r.container or is_unlisted) else r
            for r in machine.reservations
        ]
        with suppress(ShareError):
            self._plan(replace(machine, reservations=hoped))
            return SETTLING
        return 0.0

    def machine(self, owners: bool = False, twice: bool = False) -> Machine:
        """Returns the machine as this request sees it: without its own postings."""
        machine = read_machine(owners=owners, twice=twice)
        own = self._entry.lender, self._entry.ticket
        others = [r for r in machine.reservations if (r.lender, r.ticket) != own]
        others = [r for r in others if r.state != "waiting" or not self.skips_queue]
        machine = Machine(
            machine.snapshot,
            self.mask or machine.mask,
            others,
            Asker(self.pid, self.ignores_workers, self.owner, self.own_use, self.workers_part),
            request=self._standing.look(others, self._quota(machine), self._kept_workers(others)),
        )
        if self.settings.unified:
            can_page = "microsoft" not in platform.release().lower()  # WSL cannot.
            return replace(machine, host_free=host_memory_free(), can_page=can_page)
        return machine

    def _quota(self, machine: Machine) -> float:
        """Returns the quota in bytes. A request to resume has no settings but the defaults."""
        quota = self.settings.quota or defaults.in_force().quota or 1.0
        if isinstance(quota, int):
            return quota
        return quota * sum(c.total or 0 for c in machine.snapshot.cards) if quota < 1 else math.inf

    def _kept_workers(self, others: list[Reservation]) -> list[tuple[int, int]]:
        if not any(r.state == "waiting" for r in others):
            return []
        kernel = self._entry.lender[1]
        labels = registry.read(registry.Label)
        return [(0, label.pid) for label in labels if (label.role, label.owner) == ("kept", kernel)]

    def _attempt(self) -> Claim:
        """Plans and posts, and withdraws again if another process posted at the same moment."""
        if self._queued:  # Most looks find no room, and need not hold up anyone else.
            self._plan(self.machine())
        for retries in reversed(range(6)):
            with _planning, registry.turn(), ExitStack() as undo:
                machine = self.machine()
                plan = self._plan(machine)
                needs = {grant.uuid: grant.reserve for grant in plan.grants if grant.reserve}
                self._ask(machine, needs, len(needs) or 1)
                claim = Claim(plan, self._entries(plan))
                undo.callback(claim.release)
                is_hidden = claim.is_hidden()
                if not plan.share or (not is_hidden and self._still_fits(plan)):
                    undo.pop_all()
                    return claim
            # The system's generator leaves the user's random stream alone.
            time.sleep(random.SystemRandom().uniform(0, 0.1) if retries else 0)
        cause = "Other processes keep taking the memory."
        raise NotFreeError(_TABLE_IS_FULL if is_hidden else cause, "the share", needs)

    def _entries(self, plan: Plan) -> list[Reservation]:
        """Returns the reservations that keep a plan's memory."""
        state: ReservationState = "granted" if plan.share else "chosen"
        grants = [grant for grant in plan.grants if grant.reserve]
        return [replace(self._entry, uuid=g.uuid, size=g.reserve, state=state) for g in grants]

    def _still_fits(self, plan: Plan) -> bool:
        """Takes the second look, once the plan is posted."""
        rooms = self.machine(twice=True).rooms()
        return all(g.reserve <= rooms[g.uuid].size for g in plan.grants if g.uuid in rooms)

    def _ask(self, machine: Machine, sizes: dict[str, int], gpus: int) -> dict[str, int]:
        """Asks for these bytes on so many of these GPUs. Returns what needs no new room."""
        has = dict.fromkeys(sizes, 0)
        for card in machine.snapshot.cards:
            if card.uuid in sizes and card.free is not None:
                own = room_on(card, machine.reservations, machine.asker)
                lent = own.size - size_on(card, machine.reservations, Asker())
                has[card.uuid] = min(sizes[card.uuid], lent + own.slack(sizes[card.uuid]))
        needs = {uuid: size - has[uuid] for uuid, size in sizes.items()}
        self._standing.ask(max(sizes.values(), default=0), needs, gpus)
        return has

    def _queue(self, error: NotFreeError) -> Machine:
        """Joins the queue, or gives a sign of life there. Returns the machine as it was then."""
        machine = self.machine()
        has = self._ask(machine, error.needs, error.gpus)
        entry = self._standing.judge(machine.snapshot.cards, machine.reservations, time.monotonic())
        entries = [replace(entry, uuid=uuid, size=size) for uuid, size in error.needs.items()]
        self._queued = _repost(self._queued, entries)
        for posting in self._queued:
            posting.renew(has[posting.entry.uuid] + MIB - 1)  # Rounded up, as the size is down.
        return machine

    def _explain(self, error: NotFreeError) -> str:
        """Returns the same refusal with the holders' names, which are slow to find."""
        with suppress(ShareError):
            try:
                self._plan(self.machine(owners=True))
            except NotFreeError as named:
                return str(named)
        return str(error)

    def _refusal(self, error: NotFreeError, patience: float) -> str:
        """Returns the message for a request that gives up."""
        if patience:
            return f"Waited {format_duration(patience)}. {self._explain(error)}"
        other = "" if gpu_kind(self.settings) == "auto" else ", or gpu=auto for the freest GPU"
        return f"{self._explain(error)}\nAdd wait=10m to queue for it{other}."


@dataclass
class RoomRequest(ShareRequest):
    """A request for so many bytes on particular GPUs, with which a suspended process resumes."""

    needs: dict[str, int] = field(default_factory=dict)

    def _plan(self, machine: Machine) -> Plan:
        return plan_room(self.needs, machine)

    def _refusal(self, error: NotFreeError, patience: float) -> str:
        return f"Waited {format_duration(patience)}. " * bool(patience) + self._explain(error)
