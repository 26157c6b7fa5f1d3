"""Builds objects from records, in pickle's order but without recursion."""

import contextlib
import io
import pickle
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from typing import Any

from tfalloc_magic.private_names import MissingName
from tfalloc_magic.transfer import plugins
from tfalloc_magic.transfer.codec import aliases
from tfalloc_magic.transfer.codec.placeholder import Placeholder
from tfalloc_magic.transfer.codec.watchdog import Abandoned, abandonable
from tfalloc_magic.transfer.import_blocker import Blocked
from tfalloc_magic.transfer.records import (
    ARRAY,
    TENSOR,
    TOLERANT,
    UNSET,
    Content,
    NotTransferable,
    Record,
    canonical,
    finishers,
    package_of,
)
from tfalloc_magic.transfer.reducers import arrays, modules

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
            self._build([obj for obj, _ in aliases.reachable(roots, modules.main_namespace())])

    def prepare_update(self, obj: Any, record: Record) -> Callable[[], None]:
        """Decodes a new state for `obj`, and returns the function that applies it."""
        content = record.content
        self._build(record.links)
        new = None
        # An array whose content is unchanged comes without its buffer.
        if content.flags & ARRAY and len(record.buffers) >= content.head_buffers:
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
        if not record.links and not record.buffers:
            return pickle.loads(data)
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

    def persistent_load(self, position: int) -> Any:
        if position < 0:
            return self.record.buffers[~position]
        return self.loader._resolve(self.record.links[position])
