"""Transfers what `functools.lru_cache` has remembered.

A cached result may be random, or have been changed since, so computing it again will not do. Python
has no interface to the entries. They are read as the garbage collector sees them, and written by
repeating each call with another function behind the cache.
"""

import ctypes
import functools
import gc
import pickle
import re
import threading
from contextlib import suppress
from typing import Any

from tfalloc_magic.isolation.values import batches, instances, left_behind
from tfalloc_magic.isolation.values.records import Placeholder, Reduction, finish_later
from tfalloc_magic.system.private_names import MissingName

CACHED = type(functools.lru_cache(len))
_MADE = re.compile(r"__\w+__|cache_parameters")
"""The attributes that `lru_cache` itself gives to its result."""

Call = tuple[tuple[Any, ...], tuple[tuple[str, Any], ...]]
"""The arguments of one call: by position, and by name."""
Entries = list[tuple[Call, tuple[Any, ...]]] | bytes
"""Each call with its result, oldest first. The tuple is empty for a result that has to stay.

Entries with nothing but numbers and texts are one pickle, which is much quicker.
"""


def reduce(cached: Any, reduce_part: left_behind.Reduce) -> Reduction:
    """Reduces a cached function that cannot be imported."""
    args = cached.__wrapped__, cached.cache_parameters()
    added = {name: value for name, value in vars(cached).items() if not _MADE.fullmatch(name)}
    return Reduction(_make, args, _fill_own, (added, entries_of(cached, reduce_part)))


def _make(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _fill_own(cached: Any, state: tuple[dict[str, Any], Entries]) -> None:
    vars(cached).update(state[0])
    fill(cached, state[1])


def entries_of(cached: Any, reduce_part: left_behind.Reduce) -> Entries:
    """Returns what can be transferred. A result such as a connection is made in each process."""

    def can_go(value: Any) -> bool:
        return left_behind.obstacle(value, reduce_part) is None

    entries = _read(cached)[1]
    if not batches.references([entries]):
        plain = pickle.dumps([(call, (result,)) for call, result in entries], 5)
        if not instances.may_hold_named_float(plain):
            return plain
    return [(call, (result,) if can_go(result) else ()) for call, result in entries if can_go(call)]


def _read(cached: Any) -> tuple[Any, list[tuple[Call, Any]]]:
    """Returns the function behind a cache, and each call with its result."""
    # This is the order of `lru_cache_tp_traverse` in CPython's _functoolsmodule.c.
    _, *links, table, function, mark, _, _, _ = gc.get_referents(cached)
    if type(table) is not dict or type(mark) is not object or len(links) % 3:
        raise MissingName("The layout of functools.lru_cache")
    # Only a cache with a bound has links, each of which shows a key, a result and its own class.
    pairs = zip(links[::3], links[1::3], strict=True) if links else table.copy().items()
    is_typed = cached.cache_parameters()["typed"]
    return function, [(_call_of(key, mark, is_typed), result) for key, result in pairs]


def _call_of(key: Any, mark: object, is_typed: bool) -> Call:
    """Takes a key apart: the arguments, then any mark with names and values, then any types."""
    if type(key) is not tuple:  # A lone int or str.
        return (key,), ()
    count = next((index for index, part in enumerate(key) if part is mark), None)
    if count is None:
        return (key[: len(key) // 2] if is_typed else key), ()
    named = key[count + 1 :]
    if is_typed:
        named = named[: (len(named) - count) // 3 * 2]
    return key[:count], tuple(zip(named[::2], named[1::2], strict=True))


def fill(cached: Any, entries: Entries) -> None:
    """Replaces the entries, once their arguments are complete and so can be hashed."""
    finish_later(functools.partial(_write, cached, entries))


def _write(cached: Any, entries: Entries) -> None:
    function, own_entries = _read(cached)
    own, thread = dict(own_entries), threading.get_ident()

    def answer(*args: Any, **named: Any) -> Any:
        return result if threading.get_ident() == thread else function(*args, **named)

    fields = (ctypes.c_size_t * (CACHED.__basicsize__ // 8)).from_address(id(cached))
    field = list(fields).index(id(function))
    try:
        fields[field] = id(answer)
        cached.cache_clear()
        for call, sent in pickle.loads(entries) if isinstance(entries, bytes) else entries:
            # The call may have no result in this process, or an argument that has no hash.
            with suppress(KeyError, TypeError):
                result = sent[0] if sent else own[call]
                if type(result) is not Placeholder:
                    cached(*call[0], **dict(call[1]))
    finally:
        fields[field] = id(function)
