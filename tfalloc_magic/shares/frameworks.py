"""What `shares` needs from a framework that a share binds, and the list of those that it does.

A framework fixes its settings in three stages: at its import, when it lists devices, and when it
starts. It reports its stage here. In turn it reads `process.this_process` for the plan, and calls
the hold's `before_listing` and `before_start`.
"""

from typing import Protocol


class Framework(Protocol):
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
