"""What PyTorch, JAX and CuPy have in common as frameworks that only ``cap=all`` binds."""

import os

from tfalloc_magic.shares.frameworks import Framework
from tfalloc_magic.shares.plan import Plan
from tfalloc_magic.shares.process import this_process
from tfalloc_magic.system.imports import after_import
from tfalloc_magic.system.notices import say_once
from tfalloc_magic.system.units import MIB

_NO_LIMIT = 1 << 60


class BoundFramework(Framework):
    """A subclass patches its framework in `patch`, to call `before_listing` and `start`."""

    module: str

    def __init__(self) -> None:
        self.limits: dict[int, int] = {}
        """The bytes that it may take, by CUDA's number for each GPU."""
        self._listed_in = 0
        self._started = False

    def patch(self) -> None:
        """Hooks into the framework, which has been imported. It may be called again."""
        raise NotImplementedError

    def apply_limits(self) -> None:
        """Gives the running framework its new `limits`, if it can still take any."""

    def has_started(self) -> bool:
        return self._started

    def install_cap(self) -> None:
        """Patches the framework, now or when it is imported, if it has anything to follow."""
        if this_process.binds_frameworks():
            after_import(self.module, "cap", self.patch)

    def before_listing(self) -> None:
        """Lets the share settle the mask, before CUDA first reads it."""
        if this_process.hold.binds_all() and self._listed_in != os.getpid():
            if notice := this_process.hold.before_listing():
                say_once(notice)
            self._listed_in = os.getpid()

    def start(self) -> bool:
        """Takes the framework's part of the share as `limits`. Returns whether it is bound."""
        if this_process.hold.binds_all() and not self._started:
            self.before_listing()
            if (part := this_process.budget.start(self)) and part.share:
                self.limits, self._started = _limits_of(part), True
        return self._started

    def adjust(self, part: Plan, is_urgent: bool) -> None:
        if self._started and (limits := _limits_of(part)) != self.limits:
            self.limits = limits
            self.apply_limits()


def _limits_of(part: Plan) -> dict[int, int]:
    """Returns a plan's caps. Only TensorFlow can page a unified share beyond what is reserved."""
    grants = {grant.uuid: grant for grant in part.grants}
    return {
        position: min(
            (part.limit_mib(grants[grant.uuid]) or 0) * MIB, grant.reserve - part.headroom
        )
        if grant.share
        else _NO_LIMIT
        for position, grant in this_process.hold.numbered_grants()
    }
