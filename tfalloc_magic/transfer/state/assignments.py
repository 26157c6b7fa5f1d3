"""Carries what the notebook has set on the modules and classes of libraries.

A *place* is watched from the time that a cell may have set it. Whenever it holds another value than
was last seen there, that value goes to the other process, which sets it as soon as it has the
library.
"""

import functools
import operator
import sys
import types
from contextlib import suppress
from typing import Any, NamedTuple

from tfalloc_magic.imports import after_import, is_imported
from tfalloc_magic.transfer import left_behind
from tfalloc_magic.transfer.records import UNSET, Absent, package_of
from tfalloc_magic.transfer.reducers import instances, modules, trial
from tfalloc_magic.transfer.state.cell_reading import CONTENTS, Chain

# What runs the cells. Each process needs its own.
MACHINERY = (
    "IPython", "ipykernel", "jupyter_client", "traitlets", "tornado", "zmq", "asyncio", "debugpy",
    "tfalloc_magic",
)  # fmt: skip
# Each process has its own of these, or a state provider has them.
_NOT_WATCHED = (
    "sys.std", "sys.__std", "sys.path", "sys.modules", "sys.meta_path", "sys.excepthook",
    "sys.displayhook", "warnings.filters", "logging.root", "os.environ", "pandas.options",
    "builtins.get_ipython",
)  # fmt: skip


class Place(NamedTuple):
    """An attribute under a module or, with a `key`, an item or the contents of what is there."""

    module: str
    path: Chain
    key: tuple[Any, ...] = ()

    def __str__(self) -> str:
        item = "".join("[…]" if key is CONTENTS else f"[{key!r}]" for key in self.key)
        return ".".join((self.module, *self.path)) + item

    def _owner(self) -> Any:
        path = self.path if self.key else self.path[:-1]
        return functools.reduce(getattr, path, sys.modules[self.module])

    def get(self) -> Any:
        """Returns the value, or UNSET. A class's is as it was set, and not bound or inherited."""
        with suppress(Exception):
            owner = self._owner()
            if self.key:
                return owner.copy() if self.key[0] is CONTENTS else owner[self.key[0]]
            if isinstance(owner, type) or type(owner) is types.ModuleType:
                return vars(owner)[self.path[-1]]
            return getattr(owner, self.path[-1])
        return UNSET

    def set(self, value: Any) -> None:
        """Sets the value, or deletes it if that is UNSET."""
        if self.key == (CONTENTS,):
            instances.FILLS[type(value)](self._owner(), value)
        elif self.key and value is UNSET:
            del self._owner()[self.key[0]]
        elif self.key:
            self._owner()[self.key[0]] = value
        elif value is UNSET:
            delattr(self._owner(), self.path[-1])
        else:
            setattr(self._owner(), self.path[-1], value)

    def is_same(self, now: Any, before: Any) -> bool:
        """Tells whether two results of `get` stand for the same state."""
        if self.key != (CONTENTS,) or type(now) is not type(before) or now is UNSET:
            return now is before
        parts = [[*x, *x.values()] if type(x) is dict else [*x] for x in (now, before)]
        return len(now) == len(before) and all(map(operator.is_, *parts))


_NEVER_SEEN = object()
_seen: dict[Place, Any] = {}
"""What each watched place held when it was last read or set here."""
_latest: dict[Place, list[Any]] = {}
"""The newest value in any process, as `[place, value]`, or `[place]` once it has been deleted.

A new value gets a new list, which is how a transfer tells that it must be sent.
"""


def watch(place: Place) -> None:
    """Begins to watch a place, if it is a library's."""
    home = sys.modules.get(place.module)
    is_ours = place.module == "__main__" or package_of(place.module) in MACHINERY
    if not (is_ours or modules.is_users(home) or str(place).startswith(_NOT_WATCHED)):
        _seen.setdefault(place, _NEVER_SEEN)
        _note_reassigned(place)


def _note_reassigned(place: Place) -> None:
    if not place.key:
        modules.reassigned.add((place.module, ".".join(place.path)))


def watch_store(chain: Chain, key: Any, found: list[Any]) -> None:
    """Watches what `a.b.c = …` or `a.b.c[key] = …` sets. `found` is what a, b and c stand for."""
    depth = len(chain) - 1
    holders = (dict, list, set) if key is CONTENTS else (dict,)
    if len(found) < depth or not (key is UNSET or any(type(x) in holders for x in found[depth:])):
        return
    start: tuple[str, Chain] | None
    for index in reversed(range(depth)):  # The last one that another process can find.
        owner, rest = found[index], chain[index + 1 :]
        if issubclass(type(owner), types.ModuleType):
            name = owner.__name__
            start = (name, ()) if sys.modules.get(name) is owner else None
        elif issubclass(type(owner), (type, types.FunctionType)):
            named = modules.name_of(owner)
            start = (named[0], tuple(named[1].split("."))) if named else None
        else:
            continue
        if start:
            watch(Place(start[0], (*start[1], *rest), () if key is UNSET else (key,)))
            return


def collect(reduce: trial.Reduce) -> dict[str, list[Any]]:
    """Returns the newest value of every place, by the place's name, for `apply` elsewhere."""
    for place, before in list(_seen.items()):
        now = _seen[place] = place.get()
        if place.is_same(now, before):
            continue
        _latest.pop(place, None)
        if (kind := trial.obstacle(now, reduce)) is None:
            _latest[place] = [tuple(place)] if now is UNSET else [tuple(place), now]
        elif kind:
            _report(place, f"a {kind} cannot be transferred")
    return {str(place): holder for place, holder in _latest.items()}


def apply(holder: list[Any]) -> None:
    """Sets a value that `collect` has returned, now or when its module is imported."""
    place = Place(*holder[0])
    _latest[place] = holder
    _note_reassigned(place)
    if is_imported(place.module):
        _set(place)
    else:
        after_import(place.module, str(place), functools.partial(_set, place))


def _set(place: Place) -> None:
    value = [*_latest[place], UNSET][1]
    try:
        if issubclass(type(value), Absent):
            _report(place, "its value did not arrive")
        elif place.get() is not value:
            place.set(value)
    except Exception as error:
        _report(place, f"setting it failed with {error!r}")
    _seen[place] = place.get()


def _report(place: Place, why: str) -> None:
    left_behind.report(
        f"What the notebook has set as {place} stays in its process: {why}. "
        f"{left_behind.SETUP_ADVICE}"
    )
