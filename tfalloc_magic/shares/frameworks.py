"""What `shares` needs from a framework that a share binds, and the list of those that it does.

A framework fixes its settings in three stages: at its import, when it lists devices, and when it
starts. It reports its stage here. In turn it reads `process.this_process` for the plan, and calls
the hold's `before_listing` and the budget's `start`.
"""

from typing import Protocol

from tfalloc_magic.shares.plan import Plan


class Allocator(Protocol):
    """A framework as the budget sees it."""

    name: str

    def is_on_gpu(self) -> bool:
        """Returns whether it has an allocator on a GPU, whether the share binds that or not."""

    def held(self, position: int) -> int:
        """Returns the bytes that its allocator has taken from the GPU with this CUDA number."""

    def adjust(self, part: Plan) -> None:
        """Keeps to a new part of the share from now on, if its limit can still change."""


class Framework(Allocator, Protocol):
    """A library that takes GPU memory, as `shares` sees it."""

    def site_folder(self) -> str | None:
        """Returns the folder that it was imported from, or None if it is not imported."""

    def has_listed(self) -> bool:
        """Returns whether it has listed its devices, which fixes the GPUs that it can reach."""

    def has_started(self) -> bool:
        """Returns whether it has made its devices, which fixes the cap and the thread pools."""

    def install_cap(self) -> None:
        """Makes it follow this process's settings, now or when it is imported."""

    def warnings(self) -> list[str | None]:
        """Returns the reasons why the plan may not hold. None stands for a check that passed."""


registered: set[Framework] = set()


def has_started() -> bool:
    """Returns whether any framework has started, after which the share cannot change."""
    return any(framework.has_started() for framework in registered)


def started_name() -> str:
    """Returns the name of a framework that has started, for a message."""
    return max((f.name for f in registered if f.has_started()), default="TensorFlow")
