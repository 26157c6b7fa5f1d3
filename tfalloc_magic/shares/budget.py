"""Makes one budget of a share, for all the frameworks and programs that ``cap=all`` binds.

A framework's limit is the share, less the headroom, less what the others hold when it starts.
TensorFlow and JAX then keep that limit. PyTorch's and CuPy's are worked out again before
each cell, so they follow what the others take and give back.
"""

import os
import time
from dataclasses import replace
from typing import NamedTuple

from tfalloc_magic.errors import ShareError
from tfalloc_magic.gpus import registry
from tfalloc_magic.notices import say, say_once
from tfalloc_magic.shares import frameworks
from tfalloc_magic.shares.frameworks import Allocator
from tfalloc_magic.shares.plan import GRANULE, Grant, Plan
from tfalloc_magic.shares.process import this_process
from tfalloc_magic.units import format_size

_POLL = 0.2


class _Use(NamedTuple):
    """What this process's family holds on one GPU."""

    own: int | None = None
    """None if the driver does not list this process."""
    others: int = 0


class Budget:
    """The division of this process's share. `start` is its one entrance for a framework."""

    def __init__(self) -> None:
        self._reserved_by = 0
        """The pid for which the share has been reserved for good. A fork must do that again."""

    def start(self, framework: Allocator, uses_gpu: bool = True) -> Plan | None:
        """Reserves the share for a framework that is about to start, and returns its part of it.

        If it raises, the framework stays as it was and can start later.
        """
        hold = this_process.hold
        if not this_process.binds_all():
            hold.before_start(uses_gpu, framework.name)
            return hold.plan
        if self._reserved_by != os.getpid():
            if hold.holder == os.getpid():
                hold.before_start(uses_gpu, framework.name)
            elif uses_gpu:
                self._borrow(framework)
            self._reserved_by = os.getpid() if uses_gpu else 0
        plan = hold.plan
        if not (uses_gpu and plan and plan.share):
            return plan
        uses = self._measure(plan)
        part = self._part(plan, framework, uses)
        for whole, grant in zip(plan.grants, part.grants, strict=True):
            if 2 * (part.limit_mib(grant) or 0) < (plan.limit_mib(whole) or 0):
                say_once(_little_left(framework, plan, whole, grant, uses[grant.uuid]))
        return part

    def refresh(self) -> None:
        """Works out the limits that can still change, and what new programs will inherit."""
        plan = this_process.plan
        if plan and plan.binds_all and not _is_suspended() and (running := _running()):
            uses = self._measure(plan)
            for framework in running:
                framework.adjust(self._part(plan, framework, uses))
            this_process.held = {
                grant.uuid: _estimate(plan, running, position)
                for position, grant in this_process.hold.numbered_grants()
            }
        this_process.bind_children()

    def _part(self, plan: Plan, framework: Allocator, uses: dict[str, _Use]) -> Plan:
        """Returns the plan, with each share cut down to what the others leave this framework."""
        peers, grants = [other for other in _running() if other.name != framework.name], []
        positions = {grant.uuid: at for at, grant in this_process.hold.numbered_grants()}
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

    def _measure(self, plan: Plan) -> dict[str, _Use]:
        """Returns the family's use of each of the plan's GPUs, by UUID."""
        hold, pid = this_process.hold, os.getpid()
        stated = this_process.held if hold.holder != pid else {}
        uses = {grant.uuid: _Use(others=stated.get(grant.uuid, 0)) for grant in plan.grants}
        if hold.holder == pid and not (hold.settings or _running() or _has_children()):
            return uses  # A new worker or script, which so need not load NVML.
        try:
            from tfalloc_magic.gpus import families, sampler
        except ImportError:  # In another environment, which lacks NVML's bindings.
            return uses
        bounds = registry.read_bounds()
        for card in sampler.cards().cards:
            for family in families.on(card, bounds) if card.uuid in uses else ():
                if family.holder == hold.holder and family.used:
                    own = next((p.memory for p in family.processes if p.pid == pid), None)
                    uses[card.uuid] = _Use(own, family.used - (own or 0))
        return uses

    def _borrow(self, framework: Allocator) -> None:
        """Reserves the unused part of the holder's share, in a program that the holder started."""
        hold = this_process.hold
        plan = hold.plan or (hold.settings and hold.take(hold.settings, say))
        if not (plan and plan.share):
            return
        wait = this_process.in_force().wait
        deadline = time.monotonic() + (wait or 0)
        while True:
            uses = self._measure(plan)
            left = {g.uuid: (g.share or 0) - uses[g.uuid].others for g in plan.grants}
            if not (full := [g for g in plan.grants if left[g.uuid] < plan.headroom + GRANULE]):
                break
            text = (
                f"the share of {format_size(full[0].share or 0)} on {full[0].label} is used up by "
                f"pid {hold.holder}, whose share it is, and the programs that it has started."
            )
            if time.monotonic() >= deadline:
                raise ShareError(
                    f"{framework.name} cannot start: {text} Free some of it, raise it with mem= or "
                    "frac=, or add wait=10m to queue for it."
                )
            say_once(f"Waiting, since {text}")
            time.sleep(_POLL)
        hold.borrow({g.uuid: min(left[g.uuid], g.reserve) for g in plan.grants}, wait)


def _running() -> list[Allocator]:
    """Returns the frameworks that hold GPU memory in this process."""
    return sorted((f for f in frameworks.registered if f.is_on_gpu()), key=lambda f: f.name)


def _is_suspended() -> bool:
    """Returns whether a call to a framework would block, or resume this process for nothing."""
    from tfalloc_magic.gpus.nvml_proxy import proxy  # Late, to keep it out of %load_ext.

    return proxy.is_engaged


def _context_size(plan: Plan) -> int:
    """Returns the part of the headroom that CUDA's context takes, once for all frameworks."""
    return plan.headroom * 3 // 4


def _estimate(plan: Plan, running: list[Allocator], position: int) -> int:
    """Returns this process's use of a GPU, as the frameworks themselves count it."""
    return _context_size(plan) + sum(framework.held(position) for framework in running)


def _has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)  # This reaps none of them.
    except ChildProcessError:
        return False
    return True


def _little_left(framework: Allocator, plan: Plan, whole: Grant, part: Grant, use: _Use) -> str:
    """Returns the notice for a framework that gets less than half of what it would alone."""
    holders = [other.name for other in _running() if other.name != framework.name]
    holders += ["other processes under this share"] * bool(use.others)
    return (
        f"{framework.name} gets only {format_size((part.share or 0) - plan.headroom)} of the share "
        f"of {format_size(whole.share or 0)} on {whole.label}: the rest is held by "
        f"{' and '.join(holders)}. Raise the share with mem= or frac=, or use each framework in a "
        "%%tf_isolated cell of its own."
    )


budget = Budget()
