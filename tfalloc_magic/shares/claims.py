"""Chooses GPUs, reserves them, and queues when they are taken.

    read the registry and the GPUs -> plan -> post -> read again -> keep, or withdraw

Of two processes that post at once, at least one sees the other on its second look, so a GPU is
never overbooked. Taking turns only saves them the retry.
"""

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
from tfalloc_magic.gpus import registry
from tfalloc_magic.gpus.model import Snapshot
from tfalloc_magic.gpus.registry import Posting, Reservation
from tfalloc_magic.settings import Settings
from tfalloc_magic.settings.readers import YEAR
from tfalloc_magic.shares.limits import host_memory_free
from tfalloc_magic.shares.machine import read_machine
from tfalloc_magic.shares.plan import Plan, check, gpu_kind
from tfalloc_magic.shares.planner import Machine, NotFreeError, make_plan, plan_room
from tfalloc_magic.units import GIB, MIB, format_duration

# Seconds between a waiter's looks for room, its signs of life, and its reports to the user.
_POLL = 0.2
_HEARTBEAT = 2
_REPORT = 10.0

YIELD_AFTER = 5.0
"""Seconds for which a process must have been idle before it suspends on demand."""
_SUSPEND_RATE = GIB // 2
"""Bytes a second, well below what was measured, so as to allow for a slow host."""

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
        self.ticket = entries[0].ticket if entries else None
        self._lock = threading.Lock()
        self._postings = [Posting(entry) for entry in entries]

    def assign(self, pid: int) -> None:
        """Makes the reservations stand for the process that will use the memory."""
        with self._lock:
            self._postings = [_repost(old, pid=pid) for old in self._postings]

    def reservations(self) -> list[Reservation]:
        """Returns the reservations that are posted."""
        return [p.entry for p in list(self._postings) if isinstance(p.entry, Reservation)]

    def inheritable_fds(self) -> list[int]:
        """Returns the descriptors that keep the reservations across ``exec``."""
        return [fd for posting in self._postings for fd in posting.inheritable_fds()]

    def release(self) -> None:
        """Withdraws the reservations. It may be called again."""
        with self._lock:
            while self._postings:
                self._postings.pop().withdraw()


def _repost(old: Posting, **changes: Any) -> Posting:
    """Returns a changed posting. It is up before the old one goes, so that there is no gap."""
    if all(getattr(old.entry, name) == value for name, value in changes.items()):
        return old
    new = Posting(replace(old.entry, **changes))
    old.withdraw()
    return new


@dataclass
class ShareRequest:
    """One request for a share. `wait` carries it out."""

    settings: Settings
    owner: int = 0
    """The process whose own reservation this one draws on: a worker's kernel, a fork's parent."""
    place: int | None = None
    """An earlier ticket, whose place in the queue this request takes."""
    ignores_workers: bool = False
    """See `Asker.ignores_workers`."""
    mask: str | None = None
    """The GPUs to choose from, if fewer than this process was given."""
    pid: int = field(default_factory=os.getpid)
    """The process that the share is for."""

    def __post_init__(self) -> None:
        self._ticket = registry.new_ticket()
        self._queued: list[Posting] = []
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
                    limit = max(patience, self._time_to_yield(error))
                    if time.monotonic() >= began + limit:
                        raise ShareError(self._refusal(error, patience)) from None
                    self._queue(error.needs)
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
            for posting in self._queued:
                posting.withdraw()

    def _plan(self, machine: Machine) -> Plan:
        return make_plan(self.settings, machine)

    def _time_to_yield(self, error: NotFreeError) -> float:
        """Returns the seconds that idle holders of the memory need to suspend, or 0 for none."""
        machine = self._machine()
        offers = [r for r in machine.reservations if r.state == "yielding" and r.pid != self.pid]
        if uuids := {offer.uuid for offer in offers} & error.needs.keys():
            used = sum(card.used or 0 for card in machine.snapshot.cards if card.uuid in uuids)
            self._yield_limit = max(
                self._yield_limit, round(YIELD_AFTER + 10 + used / _SUSPEND_RATE)
            )
            self._saw_yielder_at = time.monotonic()
        # An offer is withdrawn a moment before the owner of a worker withdraws its reservation.
        return self._yield_limit if time.monotonic() < self._saw_yielder_at + 1 else 0.0

    def _machine(self, owners: bool = False) -> Machine:
        """Returns the machine as this request sees it: without its own postings."""
        machine = read_machine(owners=owners)
        asker = replace(
            machine.asker,
            pid=self.pid,
            ticket=self.place or self._ticket,
            ignores_workers=self.ignores_workers,
            lender=self.owner,
        )
        others = [r for r in machine.reservations if r.ticket != self._ticket]
        machine = Machine(machine.snapshot, self.mask or machine.mask, others, asker)
        if self.settings.unified:
            can_page = "microsoft" not in platform.release().lower()  # WSL cannot.
            return replace(machine, host_free=host_memory_free(), can_page=can_page)
        return machine

    def _attempt(self) -> Claim:
        """Plans and posts, and withdraws again if another process posted at the same moment."""
        if self._queued:  # Most looks find no room, and need not hold up anyone else.
            self._plan(self._machine())
        for retries in reversed(range(6)):
            with _planning, registry.turn(), ExitStack() as undo:
                machine = self._machine()
                plan = self._plan(machine)
                claim = Claim(plan, self._entries(plan, machine))
                undo.callback(claim.release)
                if not plan.share or self._still_fits(plan):
                    undo.pop_all()
                    return claim
            # The system's generator leaves the user's random stream alone.
            time.sleep(random.SystemRandom().uniform(0, 0.1) if retries else 0)
        needs = {grant.uuid: grant.reserve for grant in plan.grants}
        raise NotFreeError("Other processes keep taking the memory.", "the share", needs)

    def _entry(self, uuid: str, size: int, state: str, mark: int) -> Reservation:
        return Reservation(self.pid, uuid, size, state, self.owner, self._ticket, mark)

    def _entries(self, plan: Plan, machine: Machine) -> list[Reservation]:
        """Returns the reservations that keep a plan's memory."""
        outside = {uuid: room.outside // MIB for uuid, room in machine.rooms().items()}
        return [
            self._entry(g.uuid, g.reserve, "held" if g.share else "chosen", outside.get(g.uuid, 0))
            for g in plan.grants
            if g.reserve
        ]

    def _still_fits(self, plan: Plan) -> bool:
        """Takes the second look, once the plan is posted."""
        rooms = self._machine().rooms()
        return all(g.reserve <= rooms[g.uuid].size for g in plan.grants if g.uuid in rooms)

    def _queue(self, needs: dict[str, int]) -> None:
        """Joins the queue for these GPUs, or gives a sign of life there."""
        beat = int(time.monotonic()) // _HEARTBEAT * _HEARTBEAT
        self._queued = [_repost(old, mark=beat) for old in self._queued] or [
            Posting(self._entry(uuid, size, "waiting", beat)) for uuid, size in needs.items()
        ]

    def _explain(self, error: NotFreeError) -> str:
        """Returns the same refusal with the holders' names, which are slow to find."""
        with suppress(ShareError):
            try:
                self._plan(self._machine(owners=True))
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
