"""What `shares` needs from a framework that a share binds, and the list of those that it does.

A framework fixes its settings in three stages: at its import, when it lists devices, and when it
starts. It reports its stage here. In turn it reads `process.this_process` for the plan, and calls
the hold's `before_listing` and the budget's `start`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from tfalloc_magic.shares.plan import Plan


class Block(NamedTuple):
    """A range of GPU memory."""

    address: int
    size: int

    @classmethod
    def somewhere(cls, owner: object, size: int) -> "Block":
        """Returns a block whose address is not known, and which so overlaps no other."""
        return cls(id(owner) << 48, size)


class Framework:
    """A library that takes GPU memory. A `position` is CUDA's number for a GPU."""

    name: str

    def site_folder(self) -> str | None:
        """Returns the folder that it was imported from, if its import has fixed any setting."""
        return None

    def has_listed(self) -> bool:
        """Returns whether it has listed its devices, in case the driver cannot tell that."""
        return False

    def has_started(self) -> bool:
        """Returns whether it has made its devices, which fixes its GPUs and its thread pools."""
        raise NotImplementedError

    def is_on_gpu(self) -> bool:
        """Returns whether it has an allocator on a GPU, whether the share binds that or not."""
        raise NotImplementedError

    def held(self, position: int) -> int:
        """Returns the bytes that its allocator has taken from a GPU."""
        raise NotImplementedError

    def live(self) -> int:
        """Returns the bytes of all its tensors, on all GPUs."""
        return 0

    def blocks(self, value: Any, is_suspended: bool) -> list[Block]:
        """Returns the GPU memory that a value is, if that is one of its tensors."""
        return []

    def can_trim(self) -> bool:
        """Returns whether it is on a GPU, with an allocator whose cache we may give back."""
        return False

    def trim(self, position: int) -> None:
        """Gives back its cache. The GPU's context is current."""

    def can_resize(self) -> bool:
        """Returns whether its limit can still change, once it has started."""
        return True

    def adjust(self, part: Plan, is_urgent: bool) -> None:
        """Keeps to a new part of the share. Unless `is_urgent`, it may pass up a small gain."""

    def warnings(self) -> list[str | None]:
        """Returns the reasons why the plan may not hold. None stands for a check that passed."""
        return []


registered: dict[Framework, Callable[[], None]] = {}
"""Each framework, with what makes it follow this process's settings, now or at its import."""


def has_started() -> bool:
    """Returns whether any framework has started, after which the GPUs cannot change."""
    return any(framework.has_started() for framework in registered)


def running() -> list[Framework]:
    """Returns the frameworks that hold GPU memory in this process."""
    return sorted((f for f in registered if f.is_on_gpu()), key=lambda f: f.name)


def warnings() -> list[str | None]:
    """Returns every framework's reasons why the plan may not hold."""
    return [line for framework in registered for line in framework.warnings()]


def started_name() -> str:
    """Returns the name of a framework that has started, for a message."""
    return max((f.name for f in registered if f.has_started()), default="TensorFlow")


def fixed_name() -> str | None:
    """Returns the name of a framework that has started, and whose limit cannot change."""
    return next((f.name for f in registered if f.has_started() and not f.can_resize()), None)
