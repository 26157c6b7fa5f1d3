"""Builds objects from records, in pickle's order but without recursion.

An object that cannot be updated in place is built anew. The functions at the top of this file find
the references to the old object, and redirect them.
"""

import contextlib
import gc
import io
import pickle
import sys
import types
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from typing import Any

from tfalloc_magic.isolation.values import arrays, instances, modules, plugins
from tfalloc_magic.isolation.values.batches import Batch
from tfalloc_magic.isolation.values.instances import ATOMS
from tfalloc_magic.isolation.values.modules import Blocked
from tfalloc_magic.isolation.values.records import (
    ARRAY,
    TENSOR,
    TOLERANT,
    UNSET,
    Content,
    NotTransferable,
    Placeholder,
    Record,
    StandIn,
    canonical,
    finishers,
)
from tfalloc_magic.isolation.values.watchdog import Abandoned, abandonable
from tfalloc_magic.system.imports import package_of
from tfalloc_magic.system.private_names import MissingName


def _children(obj: Any) -> list[Any]:
    """Returns what an object holds, unless it is a library's and not ours to look into."""
    cls = type(obj)
    if issubclass(cls, StandIn):
        return [obj._record]
    if cls is Record:
        return [*obj.links, obj.value]
    if cls is Batch:
        return [obj.members]
    if cls is types.FunctionType:
        parts = [*(obj.__closure__ or ()), obj.__defaults__, obj.__kwdefaults__, vars(obj)]
        return parts if obj.__module__ == "__main__" else []
    if issubclass(cls, type):
        return list(vars(obj).values()) if obj.__module__ == "__main__" else []
    if issubclass(cls, (types.ModuleType, types.FrameType)) or plugins.is_heavy(cls):
        return []
    # These lead to the whole shell, and through it to every object in the process.
    if package_of(cls.__module__) in ("IPython", "ipykernel", "ipywidgets", "tfalloc_magic"):
        return []
    if cls is dict:  # The collector skips one whose values are stored in its instance.
        return [*obj, *obj.values()]
    attributes = instances.attributes_of(obj)
    children = gc.get_referents(obj)
    return children if attributes is None else [attributes, *children]


def reachable(roots: Iterable[Any], skip: object = None) -> Iterator[tuple[Any, list[Any]]]:
    """Yields each of the user's objects and records under `roots`, with its children."""
    stack = [root for root in roots if root is not skip]
    seen = {id(skip), *map(id, stack)}
    while stack:
        obj = stack.pop()
        children = [c for c in _children(obj) if type(c) not in ATOMS]
        yield obj, children
        for child in children:
            if id(child) not in seen:
                seen.add(id(child))
                stack.append(child)


def redirect(roots: list[Any], new: Callable[[Any], Any], skip: object = None) -> list[Any]:
    """Points each reference to an `obj` at `new(obj)`. Returns each `obj` for which one failed."""
    holders = [
        (obj, moved)
        for obj, children in reachable(roots, skip)
        if (moved := [child for child in children if new(child) is not child])
    ]
    # A tuple is itself replaced, in whatever holds it.
    tuples = {id(obj): tuple(map(new, obj)) for obj, _ in holders if type(obj) is tuple}
    stuck = [old for obj, moved in holders if not _redirect_in(obj, new) for old in moved]
    return stuck + (redirect(roots, lambda obj: tuples.get(id(obj), obj), skip) if tuples else [])


def built_value(obj: Any) -> Any:
    """Returns the value behind a stand-in if that has been built, and otherwise `obj` itself."""
    if issubclass(type(obj), StandIn) and obj._record.value is not UNSET:
        return obj._record.value
    return obj


def replace_stand_ins(roots: list[Any]) -> None:
    """Gives built objects their real parts. Variables keep stand-ins, so `unpark` works on each."""
    redirect(roots, built_value, skip=modules.main_namespace())


def _redirect_in(obj: Any, new: Callable[[Any], Any]) -> bool:
    """Redirects the references in one holder, past its overrides. Tells if all were."""
    cls = type(obj)
    if cls is Record:
        obj.links, obj.value = list(map(new, obj.links)), new(obj.value)
    elif cls is types.CellType:
        obj.cell_contents = new(obj.cell_contents)
    elif cls is types.FunctionType:
        obj.__defaults__ = new(obj.__defaults__)
    elif issubclass(cls, type):
        for key, value in list(vars(obj).items()):
            if new(value) is not value:
                type.__setattr__(obj, key, new(value))
    elif issubclass(cls, dict | list | deque):
        base: Any = next(base for base in (dict, list, deque) if issubclass(cls, base))
        for key, value in list(dict.items(obj) if base is dict else enumerate(obj)):
            if new(value) is not value:
                base.__setitem__(obj, key, new(value))
        return base is not dict or _redirect_keys(obj, new)
    else:  # An instance's dict is a holder of its own.
        return cls is tuple or instances.attributes_of(obj) is not None
    return True


def _redirect_keys(table: dict[Any, Any], new: Callable[[Any], Any]) -> bool:
    """Replaces the stand-ins among a dict's keys, as in an optimizer's. Tells if all keys moved."""
    moved = [key for key in dict.keys(table) if new(key) is not key]
    if not moved:
        return True
    # Another kind of key may be equal to one that stays, and a value may have no hash.
    if not all(issubclass(type(k), StandIn) and type(new(k)).__hash__ for k in moved):
        return False
    base: Any = OrderedDict if isinstance(table, OrderedDict) else dict
    items = [(new(key), value) for key, value in base.items(table)]
    base.clear(table)
    for key, value in items:
        base.__setitem__(table, key, value)
    return True


# Building

# A record's steps: build what its head needs, make the object, and fill in its state. Between the
# last two comes what its body needs, which may refer back to the object.
_START, _CREATE, _FILL = range(3)


def explain(error: BaseException) -> str:
    """Returns why a value could not be built, as a clause for a notice."""
    if isinstance(error, NotTransferable | MissingName):
        return str(error)
    if isinstance(error, Abandoned):
        return "rebuilding it, which runs any __setstate__, was interrupted"
    if isinstance(error, ModuleNotFoundError) and error.name:
        package = package_of(error.name)
        return f"it needs {error.name}, which is missing: {sys.executable} -m pip install {package}"
    return f"it could not be rebuilt: {type(error).__name__}: {error}"


class Loader:
    """A worker's loader, which builds everything and leaves a placeholder for what fails.

    The kernel's loaders, in stand_ins.py, override the last four methods.
    """

    _unchangeable: Collection[int] = ()
    """The ids of existing objects that must not be filled with the state that has arrived."""

    def __init__(self) -> None:
        self.built: list[Record] = []
        self.problems: list[str] = []
        self.is_stopped: Callable[[], bool] = lambda: False
        """Tells whether the user wants no more objects with a state to be built or updated."""
        self._skipped: set[Record] = set()
        self._finishers: list[Callable[[], object]] = []

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """Collects the steps that the block passes to `finish_later`, and runs them at its end."""
        token = finishers.set(self._finishers)
        try:
            yield
            while self._finishers:
                steps, self._finishers[:] = list(self._finishers), []
                for step in steps:
                    try:
                        step()
                    except Exception as error:
                        self.problems.append(explain(error))
        finally:
            finishers.reset(token)

    def load(self, link: Any) -> Any:
        """Returns the value of a record, or its substitute. A live object is returned as it is."""
        with self.working():
            self._build([link])
            return self._resolve(link)

    def build_reachable(self, roots: Iterable[Any]) -> None:
        """Builds these records, and the parked values in the ordinary objects that they hold."""
        with self.working():
            self._build([obj for obj, _ in reachable(roots, modules.main_namespace())])

    def prepare_update(self, obj: Any, record: Record) -> Callable[[], None]:
        """Decodes a new state for `obj`, and returns the function that applies it."""
        content = record.content
        self._build(record.links)
        new = None
        if content.flags & ARRAY and record.has_buffers:
            make, args = self._unpickle(record, content.head)
            new = make(*args)
        fill, state = self._unpickle(record, content.body) if content.body else (None, None)
        return partial(self._update, obj, new, fill, state)

    @abandonable
    def _update(self, obj: Any, new: Any, fill: Any, state: Any) -> None:
        if self.is_stopped():
            raise Abandoned
        if new is not None:
            plugin = plugins.owner(type(obj))
            (plugin.assign if plugin else arrays.copy_into)(obj, new)
        if fill is not None:
            fill(obj, state)

    def release(self) -> None:
        """Drops the bytes of the records that have been built."""
        for record in self.built:
            if record.value is not UNSET:
                record.content = Content(record.content.flags, b"", label=record.content.label)
                record.links, record.buffers = [], []

    def _resolve(self, link: Any) -> Any:
        if type(link) is Record:
            return self._substitute(link) if link.value is UNSET else link.value
        return link

    def _build(self, links: list[Any]) -> None:
        """Builds the records among `links`, depth first. A failure costs only its own record."""
        stack = _starts(links)
        entered: dict[Record, int] = {}  # How many had been built when each was last started.
        while stack:
            record, step = stack.pop()
            content = record.content
            if step != _FILL and (record.value is not UNSET or record in self._skipped):
                continue
            try:
                if step == _FILL:
                    self._fill(record)
                elif step == _CREATE:
                    created = self._create(record)
                    if created and content.body and id(record.value) not in self._unchangeable:
                        stack.append((record, _FILL))
                        stack += _starts(record.links[content.head_links :])
                elif self._skips(record):
                    self._skipped.add(record)
                elif content.body and self.is_stopped():
                    raise Abandoned
                else:
                    # Coming round again is fine if an object has been made that breaks the cycle.
                    if entered.get(record) == len(self.built):
                        raise NotTransferable("it is needed to construct itself")
                    entered[record] = len(self.built)
                    stack.append((record, _CREATE))
                    stack += _starts(record.links[: content.head_links])
            except Blocked:
                record.value = UNSET
                self._skipped.add(record)
            except (Exception, Abandoned) as error:
                record.value, record.problem = UNSET, explain(error)
                self.problems.append(record.problem)
                self._give_up(record)

    @abandonable
    def _fill(self, record: Record) -> None:
        fill, state = self._unpickle(record, record.content.body)
        fill(record.value, state)

    @abandonable
    def _create(self, record: Record) -> bool:
        """Makes the object from the record's head, unless that needs one which was skipped."""
        content = record.content
        if not content.flags & TOLERANT:
            for need in map(canonical, record.links[: content.head_links]):
                if type(need) is Placeholder:
                    raise NotTransferable(need._parts[1])
                if type(need) is Record:
                    record.problem = need.problem
                    self._skipped.add(record)
                    return False
        make, args = self._unpickle(record, content.head)
        value = make(*args)
        record.value = self._as_tensor(value) if content.flags & TENSOR else value
        record.problem = ""
        self.built.append(record)
        return True

    @abandonable
    def _unpickle(self, record: Record, data: bytes) -> Any:
        unpickler = _Unpickler(io.BytesIO(data))
        unpickler.loader, unpickler.record = self, record
        return unpickler.load()

    def _skips(self, record: Record) -> bool:
        """Tells whether to leave a record unbuilt without trying."""
        return False

    def _substitute(self, record: Record) -> Any:
        """Returns what takes the place of a record that has not been built."""
        return Placeholder(str(record.content.label), record.problem)

    def _give_up(self, record: Record) -> None:
        """Makes sure that a record which has failed is not tried again."""
        record.value = self._substitute(record)

    def _as_tensor(self, array: Any) -> Any:
        """Returns what a `HostTensor` is to be in this process."""
        for plugin in plugins.PLUGINS:
            array = plugin.to_tensor(array)
        return array


def _starts(links: list[Any]) -> list[tuple[Record, int]]:
    """Returns the first step of each unbuilt record, in the order for a stack."""
    return [(r, _START) for r in reversed(links) if type(r) is Record and r.value is UNSET]


class _Unpickler(pickle.Unpickler):
    """An unpickler that finds a record's links and buffers by their positions."""

    loader: Loader
    record: Record

    def persistent_load(self, position: Any) -> Any:
        if type(position) is not int:  # The pickler gave a reduction, which has been built.
            return position
        if position < 0:
            return self.record.buffers[~position]
        return self.loader._resolve(self.record.links[position])
