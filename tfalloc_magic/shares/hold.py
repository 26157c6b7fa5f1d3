"""This process's own claim on the GPUs, from a ``%tfalloc`` line to TensorFlow's start.

a line          reserves the share for a minute, and sets the mask
devices listed  the mask is fixed; if the hold has lapsed, gpu=auto chooses again just before
context starts  the share is checked again, and reserved for as long as the process lives
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from dataclasses import replace

from tfalloc_magic.errors import ShareError
from tfalloc_magic.gpus import cuda
from tfalloc_magic.notices import say
from tfalloc_magic.settings import Settings
from tfalloc_magic.shares import environment, reservations
from tfalloc_magic.shares.gpu_choice import given_cards
from tfalloc_magic.shares.guard import guard, has_listed
from tfalloc_magic.shares.plan import Plan
from tfalloc_magic.shares.planner import make_plan
from tfalloc_magic.shares.reservations import Claim


def mask_is_fixed() -> bool:
    return has_listed() or cuda.device_count() is not None


class Hold:
    def __init__(self) -> None:
        self.settings = Settings()
        self._claim: Claim | None = None
        self._timer: threading.Timer | None = None
        self._listed: list[str] | None = None
        self._given: str | None = None
        self._lock = threading.RLock()
        self._maker = 0

    def _lender(self) -> int:
        """A script may allocate, and then train in a forked process."""
        return 0 if self._maker == os.getpid() else self._maker

    def take(self, settings: Settings, on_wait: Callable[[str], None]) -> Plan:
        """Replaces the hold, or raises and leaves it as it was."""
        claim, positions = self._within_listed(settings, on_wait)
        self.settings, self._maker = settings, self._maker or os.getpid()
        self._keep(claim, positions, float(os.environ.get("_TFALLOC_HOLD", 60)))
        return claim.plan

    def defer(self, settings: Settings | None) -> None:
        """Lets go, and claims with these settings only when TensorFlow needs a GPU."""
        self._note_listed()
        self._release()
        guard.plan = guard.positions = None
        environment.set_mask(None, pinned=False)
        self.settings = settings or Settings()
        self._arm(settings is not None)

    def _arm(self, armed: bool) -> None:
        guard.before_listing = self._before_listing if armed else lambda: None
        guard.before_start = self._before_start if armed else lambda on_gpu: None

    def _note_listed(self) -> list[str] | None:
        """The UUIDs that CUDA has fixed, in its order. Call this before the mask is changed."""
        if self._listed is None and mask_is_fixed():
            snapshot = reservations.survey().snapshot
            seen = given_cards(snapshot, os.environ.get(environment.MASK))
            self._listed = [cards[0].uuid for cards in seen.values()][: cuda.device_count()]
            if (exact := cuda.device_uuids()) is not None:
                known = {card.uuid[4:]: card.uuid for card in snapshot.cards}
                self._listed = [known.get(uuid, uuid) for uuid in exact]
        return self._listed

    def _within_listed(
        self, settings: Settings, on_wait: Callable[[str], None]
    ) -> tuple[Claim, list[int] | None]:
        listed = self._note_listed()
        if listed is None:
            return reservations.claim_for_self(
                settings, on_wait=on_wait, hold=True, lender=self._lender()
            ), None
        # Numbers still count among the GPUs that were given; auto and all keep to those listed.
        named = settings.gpu is not None and settings.gpu.kind == "named"
        mask = None if named or not listed else ",".join(listed)
        claim = reservations.claim_for_self(
            settings, on_wait=on_wait, hold=True, within=mask, lender=self._lender()
        )
        return claim, [listed.index(g.uuid) for g in claim.plan.grants if g.uuid in listed]

    def can_reach(self, settings: Settings) -> bool:
        """Whether CUDA can still see the GPUs that the settings ask for. Raises if none could."""
        empty = reservations.survey_empty()
        plan, listed = make_plan(settings, empty), self._note_listed()
        if listed is None:
            return True
        if settings.gpu is None or settings.gpu.kind == "auto":
            return len(listed) >= min(len(plan.grants), (settings.gpu and settings.gpu.count) or 1)
        return all(grant.uuid in listed for grant in plan.grants)

    def _keep(self, claim: Claim, positions: list[int] | None, seconds: float | None) -> None:
        with self._lock:
            self._release()
            self._claim, self._given = claim, environment.given_mask()
            guard.plan, guard.positions = claim.plan, positions
            if positions is None:
                environment.set_mask(claim.plan.mask, pinned=self.settings.gpu is not None)
            self._arm(True)
            if seconds is not None and claim.plan.on_gpu:
                reservations.hold_ticket = claim.ticket
                self._timer = threading.Timer(seconds, self._lapse, [claim])
                self._timer.name, self._timer.daemon = "tfalloc-hold", True
                try:
                    self._timer.start()
                except RuntimeError:  # With no thread to end the hold, there must be no hold.
                    self._release()

    def _lapse(self, claim: Claim) -> None:
        with self._lock:
            if self._claim is claim:
                self._release()

    def _release(self) -> None:
        with self._lock:
            if self._timer:
                self._timer.cancel()
            if self._claim:
                self._claim.release()
            self._claim = self._timer = reservations.hold_ticket = None

    def _before_listing(self) -> None:
        before = guard.plan
        lapsed = self._claim is None and self.settings.gpu and self.settings.gpu.kind == "auto"
        remasked = self._given != environment.given_mask()
        if before is None or (not mask_is_fixed() and (lapsed or remasked)):
            plan = self.take(self.settings, say)
            if before and before.grants != plan.grants:
                say(f"Now {plan.describe()}")

    def _before_start(self, on_gpu: bool) -> None:
        if not on_gpu:
            self._release()
            return
        plan = guard.plan or self.take(self.settings, say)
        if not plan.share:
            return
        try:
            claim = reservations.claim_for_self(
                reservations.pinned(self.settings, plan),
                on_wait=say,
                hold=False,
                lender=self._lender(),
            )
        except ShareError as error:
            raise ShareError(f"TensorFlow cannot start with these settings. {error}") from None
        claim.plan = replace(claim.plan, mask=plan.mask)
        if abs((claim.plan.total_share or 0) / (plan.total_share or 1) - 1) > 0.02:
            say(f"Now {claim.plan.describe()}")
        with self._lock:
            self._release()
            self._claim, guard.plan = claim, claim.plan
