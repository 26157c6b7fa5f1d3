"""Replaces a method on one instance, such as the shell."""

from collections.abc import Callable
from typing import Any


def override(owner: Any, name: str, method: Any) -> Callable[[], None]:
    """Replaces a method on one instance, and returns the function that puts it back.

    If something else has since been put on top, it stays, so `method` must then be harmless.
    """
    before = vars(owner).get(name)
    setattr(owner, name, method)

    def undo() -> None:
        if vars(owner).get(name) is method:
            delattr(owner, name)
            if before is not None:
                setattr(owner, name, before)

    return undo
