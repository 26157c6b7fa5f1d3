"""Makes every change to another library: it checks before it patches, and can undo.

A patch must be invisible to the code that it patches. So a replacement goes into the class that
defines the method, or into every module that exports the function, and it reports the original's
names and signature. Whatever the library compares, inspects or pickles by name then still agrees.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from types import FrameType, FunctionType
from typing import Any

from tfalloc_magic.system.imports import package_of
from tfalloc_magic.system.notices import say_once
from tfalloc_magic.system.private_names import Member, MissingName, optional


@dataclass(frozen=True)
class Patch:
    """Replaces `target` with `replace(original)`."""

    target: Member
    replace: Callable[[Any], Any]
    parameters: Sequence[str] = ()
    """The parameters of the original that the replacement relies on."""


def around(target: Member, wrapper: Callable[..., Any], *parameters: str) -> Patch:
    """Makes a patch that sends each call to `wrapper(original, *args, **kwargs)`."""

    def replace(original: Any) -> Any:
        @functools.wraps(original)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            try:
                return wrapper(original, *args, **kwargs)
            except BaseException as error:  # From Python 3.11, this drops our frames.
                while (at := error.__traceback__) and _is_ours(at.tb_frame):
                    error.__traceback__ = at.tb_next
                raise

        return wrapped

    return Patch(target, replace, parameters)


def _is_ours(frame: FrameType) -> bool:
    return package_of(frame.f_globals.get("__name__")) == package_of(__name__)


@dataclass(frozen=True, eq=False)
class Feature:
    """Patches that only work together, and so are installed all or not at all."""

    loss: str
    """What the user goes without if the feature does not fit. It follows "so" in the notice."""
    patches: Sequence[Patch]
    check: Callable[[], object] = lambda: None
    """Raises `MissingName` if another name that the patches use is gone."""
    removable: Callable[[], bool] = lambda: True
    """Whether undoing the patches now is safe."""


@dataclass(frozen=True)
class _Change:
    """One patch as it was applied, with what is needed to undo it."""

    owner: Any
    name: str
    original: Any
    """None if the owner inherited the name from `object`."""
    replacement: Any


_installed: dict[Feature, list[_Change]] = {}
_failed: dict[Feature, str] = {}
"""The notice of each feature that did not fit. The library will not change, so it is final."""


def install(*features: Feature) -> None:
    """Installs the features that are not in place. One that does not fit gets a notice instead."""
    for feature in features:
        if feature not in _installed and feature not in _failed:
            with optional(feature.loss, functools.partial(_failed.__setitem__, feature)):
                feature.check()
                changes = [change for patch in feature.patches for change in _prepare(patch)]
                for change in changes:
                    setattr(change.owner, change.name, change.replacement)
                _installed[feature] = changes
    report_failures()


def report_failures() -> None:
    """Gives the notice of each feature that did not fit, once in each process."""
    for notice in _failed.values():
        say_once(notice)


def _prepare(patch: Patch) -> list[_Change]:
    """Checks the patch's target and makes its replacement, but changes nothing yet."""
    original, signature = patch.target(), None
    if not inspect.isbuiltin(original):  # For that, `signature` would touch every module.
        with suppress(TypeError, ValueError):  # It is no function.
            signature = inspect.signature(original)
    if not set(patch.parameters) <= set(signature.parameters if signature else ()):
        raise MissingName(patch.target)
    replacement = patch.replace(original)
    if signature and isinstance(replacement, FunctionType):
        # `getfullargspec`, and with it `tf_inspect`, ignores `__wrapped__`.
        vars(replacement)["__signature__"] = signature
    places = _places(*patch.target.owner(), original)
    return [_Change(holder, name, vars(holder).get(name), replacement) for holder, name in places]


def _places(owner: Any, name: str, original: Any) -> list[tuple[Any, str]]:
    """Returns the class or the modules in which to replace what `owner` has, each with a name."""
    if isinstance(owner, type):
        # A patch on a subclass would look like an override. Keras, for one, does not restore the
        # optimizer of a model whose `compile` differs from that of its base class.
        return [(next((base for base in owner.__mro__[:-1] if name in vars(base)), owner), name)]
    # Pickle refuses a function unless its own module holds that very object under its name.
    package = package_of(getattr(original, "__module__", None))
    has_parts = hasattr(sys.modules.get(package), "__path__")
    near = [key for key in list(sys.modules) if key.startswith(package)] if has_parts else [package]
    modules = [sys.modules.get(key) for key in near if package_of(key) == package]
    names = name, getattr(original, "__name__", name)
    exports = [
        (m, n) for m in modules for n in names if getattr(m, "__dict__", {}).get(n) is original
    ]
    return list(dict.fromkeys([(owner, name), *exports]))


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
