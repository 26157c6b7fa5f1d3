"""Chooses GPUs, reserves them, and queues when they are taken.

    read the board and the GPUs -> plan -> post -> read and plan again -> keep, or withdraw

Of two processes that post at once, at least one sees the other on its second look, so a GPU is
never overbooked. Taking turns only saves them the retry.
"""

from __future__ import annotations

import os
import platform
import random
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from tfalloc_magic.errors import ShareError
from tfalloc_magic.gpus import registry
from tfalloc_magic.gpus.model import Snapshot
from tfalloc_magic.gpus.registry import Posting, Reservation
from tfalloc_magic.settings import GpuChoice, Settings
from tfalloc_magic.shares.environment import given_mask
from tfalloc_magic.shares.limits import host_memory_free
from tfalloc_magic.shares.plan import Plan, check
from tfalloc_magic.shares.planner import Machine, NotFreeError, make_plan
from tfalloc_magic.shares.room import Asker
from tfalloc_magic.units import MIB, format_duration

_POLL = 0.2
_HEARTBEAT = 2
_SILENCE = 10
"""A waiter that gives no sign of life for this many seconds, such as a stopped job, is passed."""
_REPORT = 10.0

_planning = threading.Lock()
hold_ticket: int | None = None
"""The place that this kernel's hold has in the queue. Its workers inherit it."""


def _new_lock() -> None:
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
        """From now on the reservations stand for this worker."""
        with self._lock:
            self._postings = [_repost(old, pid=pid) for old in self._postings]

    def inheritable_fds(self) -> list[int]:
        """The descriptors that keep the reservations across ``exec``."""
        return [
            descriptor for posting in self._postings for descriptor in posting.inheritable_fds()
        ]

    def release(self) -> None:
        with self._lock:
            while self._postings:
                self._postings.pop().withdraw()


def _repost(old: Posting, **changes: int) -> Posting:
    if all(getattr(old.entry, name) == value for name, value in changes.items()):
        return old
    new = Posting(replace(old.entry, **changes))  # type: ignore[arg-type]
    old.withdraw()
    return new


def claim_for_worker(
    settings: Settings, *, on_wait: Callable[[str], None], cancelled: Callable[[], bool]
) -> Claim:
    """Thread-safe. Raises KeyboardInterrupt once `cancelled` returns true."""
    return _Request(settings, os.getpid(), False).wait(on_wait, cancelled)


def claim_for_self(
    settings: Settings,
    *,
    on_wait: Callable[[str], None],
    hold: bool,
    within: str | None = None,
    lender: int = 0,
) -> Claim:
    """`hold` is for a kernel that is not about to use the GPU. `within` narrows the given mask.
    `lender` is the process that this one was forked from, if that made the hold."""
    return _Request(settings, lender, hold, within).wait(on_wait, lambda: False)


def survey(*, owners: bool = False, ticket: int | None = None) -> Machine:
    """The machine as this process finds it. `owners` adds who the processes are, at a cost."""
    from tfalloc_magic.gpus import sampler

    # The kernel lists sockets in pieces, so one reading can miss an entry that is being reposted.
    readings = registry.read()[1] + registry.read()[1]
    latest = {(r.ticket, r.uuid): r for r in readings}.values()
    now = time.monotonic()
    reservations = [r for r in latest if r.state != "waiting" or abs(now - r.mark) < _SILENCE]
    snapshot = sampler.snapshot() if owners else sampler.cards()
    pids = {process.pid for card in snapshot.cards for process in card.processes}
    # Some sandboxes list every process as pid 1.
    ours = {os.getpid(), *(r.pid for r in reservations)}
    strangers = frozenset(p for p in pids - ours if p == 1 or not _exists(p))
    asker = Asker(os.getpid(), ticket, strangers=strangers)
    return Machine(snapshot, given_mask(), reservations, asker)


def survey_empty() -> Machine:
    """The machine as it would be with nothing on its GPUs: what it refuses can never work."""
    machine = survey()
    cards = tuple(replace(c, free=c.total, used=0, processes=()) for c in machine.snapshot.cards)
    return Machine(replace(machine.snapshot, cards=cards), machine.mask)


def _exists(pid: int) -> bool:
    try:
        os.getpriority(os.PRIO_PROCESS, pid)  # Unlike /proc, it answers for other users' too.
    except (ProcessLookupError, OverflowError):
        return False
    except OSError:
        pass
    return pid > 0


def pinned(settings: Settings, plan: Plan) -> Settings:
    """The same request, for the GPUs that the plan chose."""
    uuids = tuple(grant.uuid for grant in plan.grants)
    return replace(settings, gpu=GpuChoice("named", uuids, len(uuids))) if uuids else settings


class _Request:
    def __init__(
        self, settings: Settings, owner: int, hold: bool, within: str | None = None
    ) -> None:
        self._settings, self._owner, self._hold, self._within = settings, owner, hold, within
        self._ticket = registry.new_ticket()
        self._rank = hold_ticket or self._ticket
        self._queued: list[Posting] = []

    def wait(self, on_wait: Callable[[str], None], cancelled: Callable[[], bool]) -> Claim:
        check(self._settings)
        if self._settings.gpu and self._settings.gpu.kind == "none":
            return Claim(make_plan(self._settings, Machine(Snapshot())), [])
        patience = self._settings.wait or 0.0
        deadline, report_at, reported = time.monotonic() + patience, 0.0, ""
        try:
            while not cancelled():
                try:
                    return self._attempt()
                except NotFreeError as error:
                    if time.monotonic() >= deadline:
                        raise ShareError(self._refusal(error, patience)) from None
                    self._queue(error.needs)
                    if time.monotonic() >= report_at:
                        report_at = time.monotonic() + _REPORT
                        holders = self._explain(error).partition("\n")[2]
                        if holders != reported:
                            limit = format_duration(patience)
                            on_wait(f"Waiting up to {limit} for {error.wanted}.\n{holders}")
                        reported = holders
                time.sleep(min(_POLL, max(0.0, deadline - time.monotonic())))
            raise KeyboardInterrupt
        finally:
            for posting in self._queued:
                posting.withdraw()

    def _machine(self, owners: bool = False) -> Machine:
        machine = survey(owners=owners, ticket=self._rank)
        machine = replace(
            machine,
            mask=self._within or machine.mask,
            reservations=[r for r in machine.reservations if r.ticket != self._ticket],
            asker=replace(machine.asker, ignores_workers=self._hold, lender=self._owner),
        )
        if self._settings.unified:
            can_page = "microsoft" not in platform.release().lower()
            machine = replace(machine, host_free=host_memory_free(), can_page=can_page)
        return machine

    def _attempt(self) -> Claim:
        if self._queued:  # Most looks find no room, and need not hold up anyone else.
            make_plan(self._settings, self._machine())
        for retries in reversed(range(6)):
            with _planning, registry.turn():
                machine = self._machine()
                plan = make_plan(self._settings, machine)
                claim = Claim(plan, self._entries(plan, machine))
                try:
                    if not plan.share or self._still_fits(plan):
                        return claim
                except BaseException:
                    claim.release()
                    raise
                claim.release()
            time.sleep(random.SystemRandom().uniform(0, 0.1) if retries else 0)
        raise NotFreeError(
            "Other processes keep taking the memory.",
            "the share",
            {g.uuid: g.reserve for g in plan.grants},
        )

    def _entries(self, plan: Plan, machine: Machine) -> list[Reservation]:
        rooms = {card.uuid: machine.room(card) for card in machine.snapshot.cards}
        return [
            Reservation(
                os.getpid(),
                grant.uuid,
                grant.reserve,
                "held" if grant.share else "chosen",
                self._owner,
                self._ticket,
                room.outside // MIB if (room := rooms[grant.uuid]) else 0,
            )
            for grant in plan.grants
            if grant.reserve
        ]

    def _still_fits(self, plan: Plan) -> bool:
        machine = self._machine()
        rooms = {card.uuid: machine.room(card) for card in machine.snapshot.cards}
        return all(
            (room := rooms.get(grant.uuid)) is None or grant.reserve <= room.size
            for grant in plan.grants
        )

    def _queue(self, needs: dict[str, int]) -> None:
        beat = int(time.monotonic()) // _HEARTBEAT * _HEARTBEAT
        if self._queued:
            self._queued = [_repost(old, mark=beat) for old in self._queued]
            return
        for uuid, size in needs.items():
            entry = Reservation(os.getpid(), uuid, size, "waiting", self._owner, self._ticket, beat)
            self._queued.append(Posting(entry))

    def _explain(self, error: NotFreeError) -> str:
        """The same refusal, with the holders' names."""
        with suppress(ShareError):
            try:
                make_plan(self._settings, self._machine(owners=True))
            except NotFreeError as named:
                return str(named)
        return str(error)

    def _refusal(self, error: NotFreeError, patience: float) -> str:
        if patience:
            return f"Waited {format_duration(patience)}. {self._explain(error)}"
        auto = self._settings.gpu and self._settings.gpu.kind == "auto"
        other = "" if auto else ", or gpu=auto for the freest GPU"
        return f"{self._explain(error)}\nAdd wait=10m to queue for it{other}."
