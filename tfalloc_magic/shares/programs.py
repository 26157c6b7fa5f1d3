"""Shares a share between its holder and the Python programs that the holder starts.

The holder passes the share on in its environment. A program joins it when it imports a framework,
and a fork at once. When that framework starts, the program borrows what the others have left.

A program's limit stays as it was at its start. So programs that start together each get an equal
*part* of what is left, which the others then count as taken.
"""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from tfalloc_magic.errors import ShareError
from tfalloc_magic.gpus import registry
from tfalloc_magic.gpus.registry import Part
from tfalloc_magic.settings import Scope, Settings
from tfalloc_magic.shares import environment, frameworks
from tfalloc_magic.shares.hold import Hold
from tfalloc_magic.shares.plan import GRANULE, Grant, Plan
from tfalloc_magic.system import procfs
from tfalloc_magic.system.notices import mention
from tfalloc_magic.system.units import MIB, format_size

_POLL = 0.2
_TOGETHER = 10.0
"""Programs start together if they have joined the share within this many seconds."""
_SETTLING = 0.3
"""Seconds that a program gives the others to join, such as the later forks of a pool."""
_SMALLEST_PART = 256 * MIB


class Use(NamedTuple):
    """What this process's family holds on one GPU."""

    own: int | None = None
    """None if the driver does not list this process."""
    others: int = 0


class Programs:
    """The processes that come under this process's share, whether it is their holder or not."""

    def __init__(self, hold: Hold, in_force: Callable[[], Settings]) -> None:
        self._hold, self._in_force = hold, in_force
        self.holders_use: dict[str, int] = {}
        """What the holder of the share takes to be its own use of each GPU, by UUID."""
        self._posting: registry.Posting | None = None
        """This program's `Part`."""

    def pass_share_on(self) -> None:
        """Sets the variables that pass the share on under ``cap=all``, or else unsets them."""
        hold, plan, inheritance, limit = self._hold, self._hold.plan, None, None
        if hold.binds_all():
            settings = hold.settings or self._in_force()
            inheritance = environment.Inheritance(
                hold.holder,
                plan.to_json() if plan else None,
                settings.pick([*Scope.SHARE.keys, "wait", "quota"]).words(),
                hold.is_reserved_elsewhere,
                self.holders_use,
            )
            limit = plan.share - plan.headroom if plan and plan.share else None
        environment.bind_children(inheritance, limit)

    def join(self, is_fork: bool = False) -> None:
        """Tells the holder's other programs that this one may be about to take GPU memory."""
        self._posting = None
        with suppress(OSError):
            part = Part(os.getpid(), self._hold.holder, time.time(), is_fork=is_fork)
            self._posting = registry.Posting(part)

    def borrow(self, framework: str) -> None:
        """Reserves the unused part of the holder's share, for a framework of this program."""
        hold = self._hold
        plan = hold.plan or (hold.settings and hold.take(hold.settings, mention))
        if not (plan and plan.share):
            return
        if own := self._unsized_part():
            time.sleep(max(0.0, min(_SETTLING, own.since + _SETTLING - time.time())))
        wait, least = self._in_force().wait, plan.headroom + GRANULE
        deadline, told = time.monotonic() + (wait or 0), ""
        while True:
            if min((left := self._left(plan)).values()) >= least:
                with registry.turn():  # Another program may have just taken the rest.
                    if min((left := self._left(plan)).values()) >= least:
                        self._take_part(min(left.values()), plan.headroom)
                        break
            full = min(left, key=left.__getitem__)
            text = (
                f"the share of {format_size(full.share or 0)} on {full.label} is used up by "
                f"pid {hold.holder}, whose share it is, and the programs that it has started."
            )
            if time.monotonic() >= deadline:
                raise ShareError(
                    f"{framework} cannot start: {text} Free some of it, raise it with mem= or "
                    "frac=, or add wait=10m to queue for it."
                )
            if text != told:
                mention(f"Waiting, since {text}")
            told = text
            time.sleep(_POLL)
        hold.borrow({grant.uuid: min(size, grant.reserve) for grant, size in left.items()}, wait)

    def _left(self, plan: Plan) -> dict[Grant, int]:
        uses = self.measure(plan)
        return {grant: (grant.share or 0) - uses[grant.uuid].others for grant in plan.grants}

    def _unsized_part(self) -> Part | None:
        own = self._posting and self._posting.entry
        return own if isinstance(own, Part) and not own.size else None

    def _take_part(self, left: int, headroom: int) -> None:
        """Posts this program's part of what is left, if other programs are starting with it."""
        if not ((joined := self._posting) and (own := self._unsized_part())):
            return
        self._posting = None
        if together := [part for part in self._parts() if _start_together(own, part)]:
            equal = left // (1 + sum(not part.size for part in together))
            size = max(equal, min(left, headroom + _SMALLEST_PART))
            self._posting = registry.Posting(replace(own, size=size))
        joined.withdraw()

    def _parts(self) -> list[Part]:
        return [part for part in registry.read(Part) if part.holder == self._hold.holder]

    def measure(self, plan: Plan) -> dict[str, Use]:
        """Returns the family's use of each of the plan's GPUs, by UUID."""
        hold, pid = self._hold, os.getpid()
        stated = self.holders_use if hold.holder != pid else {}
        uses = {grant.uuid: Use(others=stated.get(grant.uuid, 0)) for grant in plan.grants}
        is_alone = hold.holder == pid and not procfs.has_children()
        if is_alone and not (hold.settings or frameworks.running()):
            return uses  # A new worker or script, which so need not load NVML.
        try:
            from tfalloc_magic.gpus import families, sampler
        except ImportError:  # In another environment, which lacks NVML's bindings.
            return uses
        bounds = registry.read(registry.Bound)
        parts = {} if hold.holder == pid else {part.pid: part.size for part in self._parts()}
        own_part = parts.pop(pid, 0)
        for card in sampler.cards().cards:
            if card.uuid not in uses:
                continue
            family = [f for f in families.on(card, bounds) if f.holder == hold.holder]
            used = {process.pid: process.memory or 0 for f in family for process in f.processes}
            is_listed, own = any(used.values()), used.pop(pid, None)
            others = sum(max(used.get(p, 0), parts.get(p, 0)) for p in used | parts)
            others += 0 if is_listed else uses[card.uuid].others
            beyond_part = (plan.share or 0) - own_part if own_part else 0
            uses[card.uuid] = Use(own or None, max(others, beyond_part))
        return uses


def _start_together(own: Part, other: Part) -> bool:
    """Returns whether a program divides what is left with another. Ancestors do not count.

    Most forks never use a GPU, so only their fellows leave them anything.
    """
    is_near = abs(other.since - own.since) < _TOGETHER
    is_likely = own.is_fork or other.size or not other.is_fork
    is_kin = other.pid in procfs.lineage(own.pid) or own.pid in procfs.lineage(other.pid)
    return bool(is_near and is_likely and not is_kin)
