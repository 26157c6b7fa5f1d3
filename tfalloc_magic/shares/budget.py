"""Makes one budget of a share, for all the frameworks and programs that ``cap=all`` binds.

A framework's limit is the share, less the headroom, less what the others hold. It is worked out
when the framework starts, and again before each cell where it can still change, so it follows what
the others take and give back.
"""

import gc
import math
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from tfalloc_magic.errors import ShareError
from tfalloc_magic.gpus import cuda, pools, reservations
from tfalloc_magic.gpus.pools import PoolError
from tfalloc_magic.shares import frameworks, variables
from tfalloc_magic.shares.frameworks import Framework
from tfalloc_magic.shares.hold import Hold
from tfalloc_magic.shares.plan import GRANULE, Grant, Plan
from tfalloc_magic.shares.programs import Programs, Use
from tfalloc_magic.system.notices import say_once
from tfalloc_magic.system.units import GIB, format_size


class Budget:
    """The division of this process's share. `start` is its one entrance for a framework."""

    def __init__(self, hold: Hold, programs: Programs) -> None:
        self._hold, self._programs = hold, programs
        self.lock = threading.RLock()
        """Is held for each call to a framework's allocator, so that none overlaps a suspension or
        the end of a pool. Suspension's own lock comes before it, and the hold's after it."""
        self.resume: Callable[[], object] = lambda: None
        """Returns once this process is not suspended. Like the next two, `suspension` sets it."""
        self.make_way: Callable[[], str] = lambda: ""
        """With no share, has idle holders leave the GPU. Returns a sentence if any has."""
        self.suspended_size: Callable[[], int | None] = lambda: None
        """Returns the bytes that have left the GPUs, or None unless this process is suspended."""
        self._reserved_by = 0
        """The pid for which the share has been reserved for good. A fork must do that again."""
        self._after_trim = 0, 0
        """The `figures` that the last trim has left."""
        os.register_at_fork(after_in_child=self._after_fork)

    def _after_fork(self) -> None:
        self.lock = threading.RLock()
        if self._hold.binds_all() and not self._reserved_by:  # Otherwise CUDA is closed to a fork.
            self._programs.join(is_fork=True)

    def is_suspended(self) -> bool:
        """Returns whether a call to a framework would block, or resume this process for nothing."""
        return self.suspended_size() is not None

    # Limits

    def start(self, framework: Framework, uses_gpu: bool = True) -> Plan | None:
        """Reserves the share for a framework that is about to start, and returns its part of it.

        If it raises, the framework stays as it was and can start later.
        """
        hold = self._hold
        if uses_gpu and hold.is_bounded():
            reservations.count_with(self._counted_use)
        if not hold.binds_all():
            hold.before_start(uses_gpu, framework.name)
            return hold.plan
        if self._reserved_by != os.getpid():
            if hold.holder == os.getpid():
                hold.before_start(uses_gpu, framework.name)
            elif uses_gpu:
                self._programs.borrow(framework.name)
            self._reserved_by = os.getpid() if uses_gpu else 0
        plan = hold.plan
        if not (uses_gpu and plan and plan.share):
            return plan
        self.trim(collect=False)  # The others' caches would count against it.
        with self.lock:
            uses = self._programs.measure(plan)
            part = self._part_of(plan, framework, uses)
        for whole, grant in zip(plan.grants, part.grants, strict=True):
            if 2 * (part.limit_mib(grant) or 0) < (plan.limit_mib(whole) or 0):
                say_once(_little_left(framework, plan, whole, grant, uses[grant.uuid]))
        return part

    def refresh(self) -> None:
        """Works out the limits that can still change, and what new programs will inherit."""
        with suppress(PoolError, RuntimeError):  # After a fault on the GPU, every call fails.
            self._adjust(is_urgent=False)
        self._programs.pass_share_on()

    def make_room(self) -> None:
        """Gives each framework all the room that the share has for it, at the cost of caches."""
        self.trim(collect=False)
        self._adjust(is_urgent=True)

    def _adjust(self, is_urgent: bool) -> None:
        with self.lock:
            plan = self._hold.plan
            if self.is_suspended() or not (plan and (running := frameworks.running())):
                return
            # Between the cells of Run All, one framework's cache must not crowd out another.
            if plan.binds_all and len(running) > 1 and 8 * self.cached() > (plan.share or 0):
                self.trim(collect=False)
            uses = self._programs.measure(plan) if plan.binds_all else {}
            for framework in running:
                framework.adjust(self._part_of(plan, framework, uses) if uses else plan, is_urgent)
            self._programs.holders_use = {
                grant.uuid: _estimate(plan, running, position)
                for position, grant in self._hold.numbered_grants()
            }

    def _part_of(self, plan: Plan, framework: Framework, uses: dict[str, Use]) -> Plan:
        """Returns the plan, with each share cut down to what the others leave this framework."""
        peers, grants = [other for other in frameworks.running() if other is not framework], []
        positions = {grant.uuid: at for at, grant in self._hold.numbered_grants()}
        for grant in plan.grants:
            (own, taken), position = uses[grant.uuid], positions.get(grant.uuid)
            if peers and position is not None:
                beside = _estimate(plan, peers, position)
                if own is not None:
                    beside = own - (framework.held(position) if framework.is_on_gpu() else 0)
                # The context is part of that. The framework's own libraries come on top of it.
                taken += max(0, beside - _context_size(plan))
            share = max((grant.share or 0) - taken, plan.headroom + GRANULE)
            grants.append(replace(grant, share=share))
        return replace(plan, grants=tuple(grants))

    # What is held

    def figures(self) -> tuple[int, int] | None:
        """Returns the bytes that are held and live, of what can be trimmed. None if suspended."""
        with self.lock:
            if self.is_suspended():
                return None
            found = [framework for framework in frameworks.registered if framework.can_trim()]
            held = 0
            for position in cuda.numbers_in_use() if found else ():
                with pools.on(position):
                    held += sum(framework.held(position) for framework in found)
            return held, sum(framework.live() for framework in found)

    def cached(self) -> int:
        """Returns the bytes that the frameworks which can be trimmed hold beyond their tensors."""
        held, live = self.figures() or (0, 0)
        return max(0, held - live)

    def trim(self, collect: bool = True) -> int:
        """Has the frameworks give back their caches, unless growth=off. Returns the bytes freed.

        It first collects garbage if `collect`, since a deleted model is usually a cycle.
        """
        plan = self._hold.plan
        if (plan and not plan.growth) or not any(figures := self.figures() or (0, 0)):
            return 0
        before, _ = figures
        if collect and gc.isenabled():
            gc.collect()  # Outside the lock, since finalizers are the user's code.
        with self.lock:
            for position in () if self.is_suspended() else cuda.numbers_in_use():
                with pools.on(position):
                    for framework in frameworks.registered:
                        if framework.can_trim():
                            framework.trim(position)
            after, _ = self._after_trim = self.figures() or (before, 0)
        return max(0, before - after)

    def is_trimmed(self) -> bool:
        """Returns whether the frameworks hold just what the last trim has left."""
        return self.figures() == self._after_trim

    def own_use(self) -> dict[str, int]:
        """Returns what this process and its programs hold within their share, by UUID."""
        with self.lock:
            if self.is_suspended() or not (running := frameworks.running()):
                return {}
            plan = self._hold.plan or Plan()
            if plan.share and not plan.binds_all:
                running = [framework for framework in running if framework.has_started()]
            uses, held = self._programs.measure(plan) if plan.binds_all else {}, {}
            for position, uuid in cuda.contexts().items():
                own, others = uses.get(uuid, Use())
                held[uuid] = (own or _estimate(plan, running, position)) + others
            return held

    def _counted_use(self) -> dict[str, int]:
        """Returns what this process alone holds, as its frameworks count it, by UUID."""
        with self.lock:
            running = [] if self.is_suspended() else frameworks.running()
            plan, grants = self._hold.plan or Plan(), self._hold.numbered_grants()
            in_use = cuda.numbers_in_use() if running else []
            return {g.uuid: _estimate(plan, running, at) for at, g in grants if at in in_use}

    def refuse_below_live(self, wanted: Plan) -> None:
        """Raises ShareError if this process holds more than a plan allows, even after a trim."""
        if not self._excess(wanted):
            return
        for collect in (False, True):  # Collecting garbage is slow, and so comes last.
            self.trim(collect)
            if not (excess := self._excess(wanted)):
                return
        grant, need = excess[0]
        sentences = (
            f"The share stays as it is: {format_size(grant.share or 0)} is less than the "
            f"{format_size(need)} in use on {grant.label}.",
            variables.largest(),
            f"Delete some, or write mem={math.ceil(need / GIB)}GB.",
        )
        raise ShareError(" ".join(filter(None, sentences)))

    def _excess(self, wanted: Plan) -> list[tuple[Grant, int]]:
        """Returns each grant that is too small for what is in use, with the share that would do."""
        uses = self.own_use()
        needs = [(grant, uses.get(grant.uuid, 0) + wanted.headroom // 4) for grant in wanted.grants]
        return [(grant, need) for grant, need in needs if grant.share and need > grant.share]


def _context_size(plan: Plan) -> int:
    """Returns the part of the headroom that CUDA's context takes, once for all frameworks."""
    return plan.headroom * 3 // 4


def _estimate(plan: Plan, running: list[Framework], position: int) -> int:
    """Returns this process's use of a GPU, as the frameworks themselves count it."""
    return _context_size(plan) + sum(framework.held(position) for framework in running)


def _little_left(framework: Framework, plan: Plan, whole: Grant, part: Grant, use: Use) -> str:
    """Returns the notice for a framework that gets less than half of what it would alone."""
    holders = [other.name for other in frameworks.running() if other is not framework]
    holders += ["other processes under this share"] * bool(use.others)
    return (
        f"{framework.name} gets only {format_size((part.share or 0) - plan.headroom)} of the share "
        f"of {format_size(whole.share or 0)} on {whole.label}: the rest is held by "
        f"{' and '.join(holders)}. Raise the share with mem= or frac=, or delete what they hold."
    )
