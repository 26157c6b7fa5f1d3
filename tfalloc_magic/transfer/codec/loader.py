"""Builds objects from records, in pickle's order but without recursion."""

from __future__ import annotations

import contextlib
import io
import pickle
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tfalloc_magic.errors import TravelError
from tfalloc_magic.frameworks.tensorflow import plugin
from tfalloc_magic.transfer.codec import aliases
from tfalloc_magic.transfer.codec.stand_ins import (
    STAND_INS,
    Builders,
    Deferred,
    DeferredModule,
    Placeholder,
    canonical,
    make_placeholder,
    stand_in_for,
)
from tfalloc_magic.transfer.records import (
    ARRAY,
    IMPORT,
    MODULE,
    NEEDS_FRAMEWORK,
    TENSOR,
    TOLERANT,
    UNSET,
    Content,
    NotTransferable,
    Record,
    finishers,
)
from tfalloc_magic.transfer.reducers import arrays, definitions, modules

_START, _CREATE, _FILL = range(3)


class _Unpickler(pickle.Unpickler):
    loader: Loader
    record: Record

    def persistent_load(self, place: int) -> Any:
        if place < 0:
            return self.record.buffers[~place]
        return self.loader.resolve(self.record.links[place])


def explain(error: BaseException) -> str:
    if isinstance(error, NotTransferable):
        return str(error)
    if isinstance(error, ModuleNotFoundError) and error.name:
        package = modules.package_of(error.name)
        return f"it needs {error.name}, which is missing: {sys.executable} -m pip install {package}"
    return f"it could not be rebuilt: {type(error).__name__}: {error}"


class Loader:
    """`awake` builds everything. Otherwise what needs TensorFlow gets a stand-in.

    A record that fails gets a stand-in too, or, with `give_up`, a placeholder. With `keep_own`,
    a class that this process already has is left as it is.
    """

    def __init__(self, awake: bool, give_up: bool = False, keep_own: bool = False) -> None:
        self.awake = awake
        self.built: list[Record] = []
        self.problems: list[str] = []
        self._give_up = give_up
        self._own = definitions.known_classes() if keep_own else set()
        self._resting: set[Record] = set()
        self._finishers: list[Callable[[], object]] = []

    @contextlib.contextmanager
    def working(self) -> Iterator[Loader]:
        token = finishers.set(self._finishers)
        try:
            with contextlib.nullcontext() if self.awake else modules.keeping_tensorflow_out():
                yield self
                self.finish()
        finally:
            finishers.reset(token)

    def finish(self) -> None:
        while self._finishers:
            steps, self._finishers[:] = list(self._finishers), []
            for step in steps:
                try:
                    step()
                except Exception as error:
                    self.problems.append(explain(error))

    def release(self) -> None:
        """Drops the bytes of what has been built."""
        for record in self.built:
            if record.value is not UNSET:
                record.content = Content(record.content.flags, b"", label=record.content.label)
                record.links, record.buffers = [], []

    def resolve(self, thing: Any) -> Any:
        if type(thing) is Record:
            return stand_in_for(thing, _BUILDERS) if thing.value is UNSET else thing.value
        return thing

    def load(self, thing: Any) -> Any:
        self.build([thing])
        return self.resolve(thing)

    def build(self, things: Iterable[Any]) -> None:
        stack = self._starts(list(things))
        entered: dict[Record, int] = {}
        while stack:
            record, step = stack.pop()
            content = record.content
            if step != _FILL and (record.value is not UNSET or record in self._resting):
                continue
            try:
                if step == _FILL:
                    fill, state = self.unpickle(record, content.body)
                    fill(record.value, state)
                elif step == _CREATE:
                    if self._create(record) and content.body and id(record.value) not in self._own:
                        stack.append((record, _FILL))
                        stack += self._starts(record.links[content.head_links :])
                elif self._rests(record):
                    self._resting.add(record)
                else:
                    # Coming round again is fine if a shell has been made that breaks the cycle.
                    if entered.get(record) == len(self.built):
                        raise NotTransferable("it is needed to construct itself")
                    entered[record] = len(self.built)
                    stack.append((record, _CREATE))
                    stack += self._starts(record.links[: content.head_links])
            except modules.Blocked:
                record.value = UNSET
                self._resting.add(record)
            except Exception as error:
                self._fail(record, explain(error))

    @staticmethod
    def _starts(links: list[Any]) -> list[tuple[Record, int]]:
        return [(r, _START) for r in reversed(links) if type(r) is Record and r.value is UNSET]

    def _rests(self, record: Record) -> bool:
        content = record.content
        if self.awake:
            return False
        if content.flags & MODULE and content.label:  # Importing it can wait for its first use.
            name = content.label.kind
            return name not in sys.modules and not modules.is_always_there(name)
        return bool(content.flags & NEEDS_FRAMEWORK)

    def _create(self, record: Record) -> bool:
        content = record.content
        if not content.flags & TOLERANT:
            for need in map(canonical, record.links[: content.head_links]):
                if type(need) is Placeholder:
                    raise NotTransferable(need.parts()[1])
                if type(need) is Record:
                    record.problem = need.problem
                    self._resting.add(record)
                    return False
        make, args = self.unpickle(record, content.head)
        value = make(*args)
        if content.flags & TENSOR and self.awake:
            value = plugin.as_tensor(value)
        record.value, record.problem = value, ""
        self.built.append(record)
        return True

    def _fail(self, record: Record, why: str) -> None:
        record.value, record.problem = UNSET, why
        self.problems.append(why)
        if self._give_up:
            record.value = make_placeholder(str(record.content.label or "value"), why, {})
        else:
            self._resting.add(record)

    def unpickle(self, record: Record, data: bytes) -> Any:
        if not record.links and not record.buffers:
            return pickle.loads(data)
        unpickler = _Unpickler(io.BytesIO(data))
        unpickler.loader, unpickler.record = self, record
        return unpickler.load()

    def prepare_update(self, obj: Any, record: Record) -> Callable[[], None]:
        """Decodes a new state for `obj`. The function that it returns applies it."""
        content = record.content
        self.build(record.links)
        new = None
        if content.flags & ARRAY and len(record.buffers) >= content.head_buffers:
            make, args = self.unpickle(record, content.head)
            new = make(*args)
        fill, state = self.unpickle(record, content.body) if content.body else (None, None)

        def apply() -> None:
            if new is not None:
                arrays.copy_into(obj, new)
            if fill is not None:
                fill(obj, state)

        return apply


def _main() -> dict[str, Any]:
    return getattr(sys.modules.get("__main__"), "__dict__", {})


def wake(loader: Loader, things: Iterable[Any]) -> None:
    """Builds these, and the parked values in the ordinary objects that they hold."""
    loader.build(obj for obj, _ in aliases.reachable(things, skip=_main()))


def _live(obj: Any) -> Any:
    if type(obj) in STAND_INS and obj._record.value is not UNSET:
        return obj._record.value
    return obj


def retire_stand_ins(roots: list[Any]) -> None:
    """Gives built objects their real parts. Variables keep stand-ins, so `unpark` works on each."""
    aliases.redirect(roots, _live, skip=_main())


def unpark(record: Record) -> Any:
    """Builds the value in this process, with all that it needs, or changes nothing."""
    if record.value is not UNSET:
        return record.value
    loader = Loader(awake=True)
    try:
        with loader.working():
            wake(loader, [record])
        if loader.problems:
            failure = ImportError if record.content.flags & IMPORT else TravelError
            raise failure(f"{record.content.label} cannot be loaded: {loader.problems[0]}")
    except BaseException:
        for built in loader.built:
            built.value = UNSET
        raise
    held = [link for built in loader.built for link in built.links]
    loader.release()
    retire_stand_ins(held)
    if record.content.flags & IMPORT:
        main = _main()
        imports = [name for name in list(main) if type(main[name]) in (Deferred, DeferredModule)]
        main.update({name: _live(main[name]) for name in imports})
    return record.value


def load_at_rest(thing: Any) -> Any:
    """The value if it needs no TensorFlow, and otherwise its stand-in."""
    with Loader(awake=False).working() as loader:
        value = loader.load(thing)
    loader.release()
    return value


def import_if_light(record: Record) -> Any:
    """The module, or UNSET if importing it would load TensorFlow."""
    with contextlib.suppress(Exception, modules.Blocked), modules.keeping_tensorflow_out():
        modules.load(str(record.content.label))
        return unpark(record)
    return UNSET


_BUILDERS = Builders(unpark, load_at_rest, import_if_light)
