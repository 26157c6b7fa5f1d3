"""This process's plan and its reservation, from a ``%tfalloc`` line to the framework's start.

    a line          `take` reserves the share for a minute, and sets the mask
    devices listed  `before_listing`: if that minute is over, gpu=auto chooses again
    the start       `before_start` checks the share again, and reserves it until the process ends

The first reservation lapses so that a notebook that never uses the GPU keeps nobody out. The mask
is CUDA_VISIBLE_DEVICES. The planner is imported late, to keep it out of %load_ext and of workers.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from tfalloc_magic.errors import ShareError
from tfalloc_magic.gpus import cuda
from tfalloc_magic.gpus.registry import Reservation
from tfalloc_magic.notices import say
from tfalloc_magic.settings import GpuChoice, Settings
from tfalloc_magic.shares import environment, frameworks
from tfalloc_magic.shares.environment import MASK
from tfalloc_magic.shares.plan import Plan, gpu_kind

if TYPE_CHECKING:
    from tfalloc_magic.shares.claims import Claim


def _mask_is_fixed() -> bool:
    """Returns whether CUDA has read the mask, through a framework or any other library."""
    return any(f.has_listed() for f in frameworks.registered) or cuda.device_count() is not None


class Hold:
    """The part of `ProcessShare` that has the GPUs: the plan, the mask and the reservation."""

    def __init__(self) -> None:
        self.plan: Plan | None = None
        self.positions: list[int] | None = None
        """CUDA's number for each of the plan's GPUs, if it listed them before the plan was made."""
        self.settings: Settings | None = None
        """What to claim with. None if there is no share, or if another process has claimed it."""
        self.ticket: int | None = None
        """The place in the queue, until the first reservation ends. Workers use it too."""
        self._claim: Claim | None = None
        self._timer: threading.Timer | None = None
        self._listed: list[str] | None = None
        self._given_mask: str | None = None
        """The user's own mask when the plan was made."""
        self._first_pid = 0
        """The process that first took the hold. It differs from ours after a fork."""
        self._lock = threading.RLock()

    def take(self, settings: Settings, on_wait: Callable[[str], None]) -> Plan:
        """Replaces the plan and reserves it for a minute, or raises and changes nothing."""
        listed = self._listed_uuids()
        # Numbers still count among the GPUs that were given; auto and all keep to those listed.
        mask = ",".join(listed) if listed and gpu_kind(settings) != "named" else None
        claim = self._request(settings, on_wait, ignores_workers=True, mask=mask)
        plan = claim.plan
        with self._lock:
            self._replace_claim(claim)
            self.plan, self.settings = plan, settings
            self._given_mask = environment.given_mask()
            self._first_pid = self._first_pid or os.getpid()
            if listed is None:
                environment.set_mask(plan.mask, pinned=settings.gpu is not None)
            else:
                self.positions = [listed.index(g.uuid) for g in plan.grants if g.uuid in listed]
            if plan.on_gpu:
                self._start_timer(claim)
        return plan

    def defer(self, settings: Settings | None) -> None:
        """Drops the plan. With settings, it claims again once a framework needs a GPU."""
        self._listed_uuids()  # This is the last chance, since the mask is about to change.
        self._replace_claim(None)
        self.plan, self.positions, self.settings = None, None, settings
        environment.set_mask(None, pinned=False)

    def inherit(self, plan: Plan) -> None:
        """Follows a plan that the process which started this one has reserved."""
        if plan.mask is not None:  # These now count as the GPUs that the process was given.
            os.environ[MASK] = plan.mask
        environment.set_mask(plan.mask, pinned=True)
        self.plan = plan

    def can_reach(self, settings: Settings) -> bool:
        """Returns whether CUDA can still see the GPUs asked for. Raises if no process could."""
        from tfalloc_magic.shares import machine, planner

        grants = planner.make_plan(settings, machine.read_empty_machine()).grants
        if (listed := self._listed_uuids()) is None:
            return True
        if settings.gpu is None or settings.gpu.kind == "auto":
            return len(listed) >= min(len(grants), (settings.gpu and settings.gpu.count) or 1)
        return all(grant.uuid in listed for grant in grants)

    def has_narrowed_cuda(self) -> bool:
        """Returns whether CUDA has read the plan's mask, and so will never see other GPUs."""
        return self._own_mask() is not None and cuda.device_count() is not None

    def before_listing(self) -> str | None:
        """Settles the mask just before a framework lists devices. Returns a notice, if any."""
        before = self.plan
        if self.settings:
            lapsed = self._claim is None and gpu_kind(self.settings) == "auto"
            remasked = self._given_mask != environment.given_mask()
            if before is None or ((lapsed or remasked) and not _mask_is_fixed()):
                plan = self.take(self.settings, say)
                if before and before.grants != plan.grants:
                    say(f"Now {plan.describe()}")
        if not (notice := self.ignored_mask_notice()):
            return None
        mask = os.environ.get(MASK)
        if mask is not None and mask.strip()[:1] in ("", "-"):  # Hiding every GPU is safe.
            self.plan = Plan(mask=mask)
            return f"The code set CUDA_VISIBLE_DEVICES={mask}, so it runs on the CPU."
        os.environ[MASK] = self._own_mask() or ""
        return notice

    def before_start(self, uses_gpu: bool) -> None:
        """Reserves the share for good, just before a framework starts. It may change the plan.

        If it raises, the framework stays as it was and can start later.
        """
        if self.settings is None:
            return
        if not uses_gpu:
            self._replace_claim(None)
            return
        plan = self.plan or self.take(self.settings, say)
        if not plan.share:
            return
        uuids = tuple(grant.uuid for grant in plan.grants)
        same_gpus = replace(self.settings, gpu=GpuChoice("named", uuids, len(uuids)))
        try:
            claim = self._request(same_gpus, say)
        except ShareError as error:
            raise ShareError(f"TensorFlow cannot start with these settings. {error}") from None
        self._replace_claim(claim)
        self.plan = replace(claim.plan, mask=plan.mask)
        # A share of all that is free follows the others' use. A small drift is not worth a notice.
        if abs((self.plan.total_share or 0) / (plan.total_share or 1) - 1) > 0.02:
            say(f"Now {self.plan.describe()}")

    def reservations(self) -> list[Reservation]:
        """Returns the reservations that this process keeps itself."""
        claim = self._claim
        return claim.reservations() if claim else []

    def replace_reservations(self, entries: list[Reservation]) -> None:
        """Keeps these in place of those: none while it is suspended, and its share afterwards."""
        from tfalloc_magic.shares.claims import Claim

        self._replace_claim(Claim(self.plan or Plan(), entries) if entries else None)

    def ignored_mask_notice(self) -> str | None:
        """Returns a notice if the user's code has overwritten the plan's mask."""
        if self.plan is None or self._own_mask() in (None, os.getenv(MASK)):
            return None
        return (
            f"The code's own CUDA_VISIBLE_DEVICES={os.getenv(MASK, '')} is ignored; "
            f"choose GPUs with gpu=. In force: {self.plan.describe(note=False)}"
        )

    def _own_mask(self) -> str | None:
        """Returns the mask that we have set, which a plan made after the listing does not do."""
        return self.plan.mask if self.plan and self.positions is None else None

    def _listed_uuids(self) -> list[str] | None:
        """Returns the GPUs that CUDA has fixed, in its order, or None if it has not yet."""
        if self._listed is None and _mask_is_fixed():
            from tfalloc_magic.shares.machine import listed_uuids

            self._listed = listed_uuids()
        return self._listed

    def _request(self, settings: Settings, on_wait: Callable[[str], None], **options: Any) -> Claim:
        """Claims a share. A script may allocate and then train in a fork, which uses its hold."""
        from tfalloc_magic.shares.claims import ShareRequest

        owner = 0 if self._first_pid == os.getpid() else self._first_pid
        return ShareRequest(settings, owner, self.ticket, **options).wait(on_wait)

    def _start_timer(self, claim: Claim) -> None:
        """Makes the claim lapse after a minute, unless it has been replaced by then."""

        def lapse() -> None:
            with self._lock:
                if self._claim is claim:
                    self._replace_claim(None)

        self.ticket = claim.ticket
        self._timer = threading.Timer(float(os.environ.get("_TFALLOC_HOLD", 60)), lapse)
        self._timer.name, self._timer.daemon = "tfalloc-hold", True
        try:
            self._timer.start()
        except RuntimeError:  # With no thread to end the reservation, there must be none.
            lapse()

    def _replace_claim(self, claim: Claim | None) -> None:
        """Releases the present claim, if any, and keeps this one in its place."""
        with self._lock:
            if self._timer:
                self._timer.cancel()
            if self._claim:
                self._claim.release()
            self._claim, self._timer, self.ticket = claim, None, None
