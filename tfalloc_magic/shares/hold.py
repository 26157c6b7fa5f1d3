"""This process's plan and its reservation, from a ``%tfalloc`` line to the framework's start.

    a line          `take` reserves the share for a minute, and sets the mask
    devices listed  `before_listing`: if that minute is over, gpu=auto chooses again
    the start       `before_start` checks the share again, and reserves it until the process ends
    a later line    `claim_resize` reserves another size, and `keep` takes that in place of the old

The first reservation lapses so that a notebook that never uses the GPU keeps nobody out. The mask
is CUDA_VISIBLE_DEVICES. The planner is imported late, to keep it out of %load_ext and of workers.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from tfalloc_magic.errors import ShareError
from tfalloc_magic.gpus import cuda, registry
from tfalloc_magic.gpus.registry import Bound, Posting, Reservation
from tfalloc_magic.settings import GpuChoice, Settings
from tfalloc_magic.shares import environment, frameworks
from tfalloc_magic.shares.environment import MASK
from tfalloc_magic.shares.plan import Grant, Plan, gpu_kind
from tfalloc_magic.system.notices import mention

if TYPE_CHECKING:
    from tfalloc_magic.shares.claims import Claim


def _mask_is_fixed() -> bool:
    """Returns whether CUDA has read the mask, through a framework or any other library."""
    return any(f.has_listed() for f in frameworks.registered) or cuda.device_count() is not None


class Hold:
    """The part of `ProcessShare` that has the GPUs: the plan, the mask and the reservation."""

    def __init__(
        self, on_change: Callable[[], None], own_use: Callable[[], dict[str, int]]
    ) -> None:
        self.plan: Plan | None = None
        self.holder = os.getpid()
        """The process whose share it is. That is another in a fork, and in a bound program."""
        self.is_reserved_elsewhere = False
        """Whether the process that started this one has reserved the share for good."""
        self.positions: list[int] | None = None
        """CUDA's number for each of the plan's GPUs, if CUDA listed them before the plan."""
        self.settings: Settings | None = None
        """What to claim with. None if there is no share, or if another process has claimed it."""
        self._claim: Claim | None = None
        self._timer: threading.Timer | None = None
        self._listed: list[str] | None = None
        self._given_mask: str | None = None
        """The user's own mask when the plan was made."""
        self._first_pid = 0
        """The process that first took the hold. It differs from ours after a fork."""
        self.owner = 0
        """For a worker, its kernel or script."""
        self._lock = threading.RLock()
        self._bounds: list[Posting] = []
        self._on_change, self._own_use = on_change, own_use

    def take(self, settings: Settings, on_wait: Callable[[str], None]) -> Plan:
        """Replaces the plan and reserves it for a minute, or raises and changes nothing."""
        listed = self._listed_uuids()
        # Numbers still count among the GPUs that were given; auto and all keep to those listed.
        mask = ",".join(listed) if listed and gpu_kind(settings) != "named" else None
        own_use = self._own_use() if settings.cap != "tensorflow" else {}
        claim = self._request(settings, on_wait, ignores_workers=True, mask=mask, own_use=own_use)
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
            self._announce()
        return plan

    def defer(self, settings: Settings | None) -> None:
        """Drops the plan. With settings, it claims again once a framework needs a GPU."""
        self._listed_uuids()  # The list may have to be read from the mask, which now changes.
        self._replace_claim(None)
        self.plan, self.positions, self.settings = None, None, settings
        environment.set_mask(None, pinned=False)
        self._announce()

    def inherit(self, plan: Plan) -> None:
        """Follows a plan that the process which started this one has reserved."""
        if plan.mask is not None:  # These now count as the GPUs that the process was given.
            os.environ[MASK] = plan.mask
        environment.set_mask(plan.mask, pinned=True)
        self.plan = plan
        self._announce()

    def join(self, holder: int, is_reserved: bool) -> None:
        """Makes the share, whichever way it comes, that of the process with this pid."""
        self.holder, self.is_reserved_elsewhere = holder, is_reserved
        if holder != os.getpid():
            self._first_pid = holder

    def will_lapse(self) -> bool:
        """Returns whether the reservation is the first minute's, and no framework has started."""
        return self._timer is not None

    def is_bounded(self) -> bool:
        """Returns whether a share is in force, even if its GPUs are yet to be chosen."""
        return bool(self._bounds)

    def binds_all(self) -> bool:
        """Returns whether a share is in force that binds every framework and Python program."""
        if self.plan:
            return self.plan.binds_all
        return self.is_bounded() and bool(self.settings and self.settings.cap != "tensorflow")

    def numbered_grants(self) -> list[tuple[int, Grant]]:
        """Returns the plan's GPUs, each after CUDA's number for it."""
        grants = self.plan.grants if self.plan else ()
        positions = range(len(grants)) if self.positions is None else self.positions
        return list(zip(positions, grants, strict=False))

    def _announce(self) -> None:
        """Posts the share for those who check on it, and tells the process that it has changed."""
        pid, settings, bounds = os.getpid(), self.settings, []
        if plan := self.plan:
            shares = [(grant.uuid, grant.share) for grant in plan.grants if grant.share]
            bounds = [Bound(pid, self.holder, *share, 0, plan.binds_all) for share in shares]
        elif settings and (settings.mem or settings.frac) and gpu_kind(settings) != "none":
            size = settings.mem or 0, round(1_000_000 * (settings.frac or 0))
            bounds = [Bound(pid, self.holder, Bound.ANY_GPU, *size, settings.cap != "tensorflow")]
        with suppress(OSError):  # With no descriptor left, the old ones stay.
            old, self._bounds = self._bounds, list(map(Posting, bounds))
            for posting in old:
                posting.withdraw()
        self._on_change()

    def can_reach(self, settings: Settings) -> bool:
        """Returns whether CUDA can still see the GPUs asked for. Raises if no process could."""
        grants = self.plan_alone(settings, on_same_gpus=False).grants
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
                plan = self.take(self.settings, mention)
                if before and before.grants != plan.grants:
                    mention(f"Now {plan.describe()}")
        if not (notice := self.ignored_mask_notice()):
            return None
        mask = os.environ.get(MASK)
        if mask is not None and mask.strip()[:1] in ("", "-"):  # Hiding every GPU is safe.
            self.plan = Plan(mask=mask)
            self._announce()
            return f"The code set CUDA_VISIBLE_DEVICES={mask}, so it runs on the CPU."
        os.environ[MASK] = self._own_mask() or ""
        return notice

    def before_start(self, uses_gpu: bool, framework: str) -> None:
        """Reserves the share for good, just before a framework starts. It may change the plan.

        If it raises, the framework stays as it was and can start later.
        """
        if self.settings is None:
            return
        if not uses_gpu:
            self._replace_claim(None)
            return
        plan = self.plan or self.take(self.settings, mention)
        if not plan.share:
            return
        try:
            claim = self._request(
                self._on_same_gpus(self.settings), mention, own_use=self._own_use()
            )
        except ShareError as error:
            raise ShareError(f"{framework} cannot start with these settings. {error}") from None
        self._replace_claim(claim)
        self.plan = replace(claim.plan, mask=plan.mask)
        self._announce()
        # A share of all that is free follows the others' use. A small drift is not worth a notice.
        if abs((self.plan.total_share or 0) / (plan.total_share or 1) - 1) > 0.02:
            mention(f"Now {self.plan.describe()}")

    def _on_same_gpus(self, settings: Settings) -> Settings:
        uuids = tuple(grant.uuid for _, grant in self.numbered_grants())
        return replace(settings, gpu=GpuChoice("named", uuids, len(uuids)))

    def plan_alone(self, settings: Settings, *, on_same_gpus: bool = True) -> Plan:
        """Returns the plan that these settings would give if the GPUs were empty."""
        from tfalloc_magic.shares import machine, planner

        settings = self._on_same_gpus(settings) if on_same_gpus else settings
        return planner.make_plan(settings, machine.read_empty_machine())

    def claim_resize(self, settings: Settings, on_wait: Callable[[str], None]) -> Claim:
        """Reserves another share of the same GPUs, beside the present one. See `keep`."""
        from tfalloc_magic.shares.claims import Claim

        assert self.plan is not None
        plan, is_reserved = self.plan_alone(settings), self._claim or self.is_reserved_elsewhere
        pairs = zip(plan.grants, self.plan.grants, strict=True)
        if plan.share and not (is_reserved and all(a.reserve <= b.reserve for a, b in pairs)):
            return self._request(self._on_same_gpus(settings), on_wait, own_use=self._own_use())
        # The new share needs no more room than the old, so there is no queueing.
        sizes = [(grant.uuid, grant.reserve) for grant in plan.grants if grant.share]
        return Claim(
            plan, [Reservation(os.getpid(), *size, owner=self._lender()) for size in sizes]
        )

    def keep(self, claim: Claim, settings: Settings) -> None:
        """Makes the claim for a resize this process's plan and reservation, until it ends."""
        assert self.plan is not None
        self._replace_claim(claim)
        self.plan, self.settings = replace(claim.plan, mask=self.plan.mask), settings
        self.is_reserved_elsewhere = False
        self._announce()

    def largest_share(self) -> int | None:
        """Returns the largest share of the same GPUs that is free now, if that can be told."""
        from tfalloc_magic.shares.claims import ShareRequest

        request = ShareRequest(Settings(), self._lender(), own_use=self._own_use())
        rooms = request.machine().rooms()
        sizes = [
            rooms[grant.uuid].size for _, grant in self.numbered_grants() if grant.uuid in rooms
        ]
        return min(sizes, default=None)

    def borrow(self, needs: dict[str, int], wait: float | None) -> None:
        """Reserves these bytes out of the holder's share, unless another of its programs has."""
        from tfalloc_magic.shares.claims import RoomRequest

        pid, holder = os.getpid(), self.holder
        with_own_share = {
            bound.pid for bound in registry.read(registry.Bound) if bound.pid == bound.holder
        }
        granted = [
            r for r in registry.read(Reservation) if r.state == "granted" and not r.container
        ]
        others = [entry.pid for entry in granted if entry.owner == holder]
        reserved = {entry.uuid for entry in granted if entry.pid == holder and not entry.owner}
        if set(others) - with_own_share - {pid}:
            self._replace_claim(None)
        elif self.is_reserved_elsewhere or reserved >= needs.keys():
            # No new room is needed. The entry only keeps our use from being counted twice.
            self.replace_reservations([Reservation(pid, *n, owner=holder) for n in needs.items()])
        else:
            self._replace_claim(None)
            self._replace_claim(RoomRequest(Settings(wait=wait), holder, needs=needs).wait(mention))

    def claim_for_worker(
        self, settings: Settings, *, on_wait: Callable[[str], None], cancelled: Callable[[], bool]
    ) -> Claim:
        """Reserves a share for a worker, which may use this hold.

        It is thread-safe. It raises KeyboardInterrupt once `cancelled` returns true.
        """
        from tfalloc_magic.shares.claims import ShareRequest

        return ShareRequest(settings, os.getpid()).wait(on_wait, cancelled)

    def reservations(self) -> list[Reservation]:
        """Returns the reservations that this process keeps itself."""
        claim = self._claim
        return claim.reservations() if claim else []

    def replace_reservations(self, entries: list[Reservation]) -> None:
        """Keeps these reservations in place of the present ones. A suspended process has none."""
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

        request = ShareRequest(settings, self._lender(), **options)
        return request.wait(on_wait)

    def _lender(self) -> int:
        """Returns the process on whose reservation this one's draws, or 0."""
        return self.owner if self._first_pid in (0, os.getpid()) else self._first_pid

    def _start_timer(self, claim: Claim) -> None:
        """Makes the claim lapse after a minute, unless it has been replaced by then."""

        def lapse() -> None:
            with self._lock:
                if self._claim is claim:
                    self._replace_claim(None)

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
            self._claim, self._timer = claim, None
