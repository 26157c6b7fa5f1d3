"""The one registry of changes to other libraries: it checks before it patches, and can undo."""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tfalloc_magic.notices import say_once
from tfalloc_magic.private_names import Member, MissingName, optional


@dataclass(frozen=True)
class Patch:
    """Replaces `target` with `replace(original)`."""

    target: Member
    replace: Callable[[Any], Any]
    parameters: Sequence[str] = ()
    """Those of the original that the replacement relies on."""


def around(target: Member, wrapper: Callable[..., Any], *parameters: str) -> Patch:
    """Makes a patch that sends each call to `wrapper(original, *args, **kwargs)`."""

    def replace(original: Any) -> Any:
        @functools.wraps(original)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            return wrapper(original, *args, **kwargs)

        return wrapped

    return Patch(target, replace, parameters)


@dataclass(frozen=True, eq=False)
class Feature:
    """Patches that only work together, and so are installed all or not at all."""

    loss: str
    """What the user goes without if it cannot be installed. It follows "so" in the notice."""
    patches: Sequence[Patch]
    check: Callable[[], object] = lambda: None
    """Raises `MissingName` if another name that the patches use is gone."""
    removable: Callable[[], bool] = lambda: True
    """Whether undoing it now is safe."""


@dataclass(frozen=True)
class _Change:
    """One patch as it was applied, with what is needed to undo it."""

    owner: Any
    name: str
    original: Any
    """None if the owner inherited it."""
    replacement: Any


_installed: dict[Feature, list[_Change]] = {}
_failed: dict[Feature, str] = {}
"""The notice of each feature that did not fit. The library will not change, so it is final."""


def install(*features: Feature) -> None:
    """Installs those that are not in place. One that does not fit gets a notice instead."""
    for feature in features:
        if feature not in _installed and feature not in _failed:
            with optional(feature.loss, functools.partial(_failed.__setitem__, feature)):
                feature.check()
                changes = [_prepare(patch) for patch in feature.patches]
                for change in changes:
                    setattr(change.owner, change.name, change.replacement)
                _installed[feature] = changes
    report_failures()


def report_failures() -> None:
    """Gives the notice of each feature that did not fit, once in each process."""
    for notice in _failed.values():
        say_once(notice)


def _prepare(patch: Patch) -> _Change:
    """Checks the patch's target and makes its replacement, but changes nothing yet."""
    original = patch.target()
    try:
        known = inspect.signature(original).parameters if patch.parameters else ()
    except (TypeError, ValueError):  # It is no Python function any more.
        known = ()
    if any(name not in known for name in patch.parameters):
        raise MissingName(patch.target)
    owner, name = patch.target.owner()
    return _Change(owner, name, vars(owner).get(name), patch.replace(original))


def uninstall() -> None:
    """Removes each feature that is removable, unless somebody has since patched on top of it."""
    for feature, changes in reversed(list(_installed.items())):
        on_top = all(
            vars(change.owner).get(change.name) is change.replacement for change in changes
        )
        if on_top and feature.removable():
            for change in _installed.pop(feature):
                if change.original is None:
                    delattr(change.owner, change.name)
                else:
                    setattr(change.owner, change.name, change.original)
