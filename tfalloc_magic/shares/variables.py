"""Finds the variables that hold this process's GPU memory, for `%tfalloc vars` and for errors.

It follows references as the garbage collector does, so it runs none of the user's code. Memory
that several variables reach is counted once, for the one that reaches it most directly.
"""

import gc
import re
import sys
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Container, Iterable, Iterator
from contextlib import suppress
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from tfalloc_magic.shares import frameworks
from tfalloc_magic.shares.frameworks import Block
from tfalloc_magic.system.frontend import running_shell
from tfalloc_magic.system.units import MIB, format_size, printable

TRACEBACK = "the last traceback"
_HISTORY = re.compile(r"_{1,3}|_\d+|_oh|Out|__\w+__")


class Holder(NamedTuple):
    """A variable, an `Out[n]` or the last traceback, with the GPU memory that counts as its own."""

    name: str
    size: int
    others: list[str]
    """Those that also hold it, and so must go too if its memory is to be freed."""


def _roots() -> dict[str, Any]:
    shell = running_shell()
    namespace = dict(shell.user_ns if shell else vars(sys.modules["__main__"]))
    roots = {str(name): v for name, v in namespace.items() if not _HISTORY.fullmatch(str(name))}
    results = {f"Out[{n}]": value for n, value in dict(namespace.get("_oh", {})).items()}
    if "_" in namespace and not any(namespace["_"] is value for value in results.values()):
        roots["_"] = namespace["_"]  # The user's own, as in `_, labels = batch`.
    error = [getattr(sys, name, None) for name in ("last_value", "last_traceback")]
    return roots | results | {TRACEBACK: error}


def _gateways() -> dict[int, Any]:
    """Returns the shell and the modules' namespaces, by id. They lead to everything."""
    shell = running_shell()
    modules = [m for m in list(sys.modules.values()) if issubclass(type(m), ModuleType)]
    namespaces = (ModuleType.__getattribute__(module, "__dict__") for module in modules)
    gateways = shell, getattr(shell, "kernel", None), sys.modules, *namespaces
    return {id(one): one for one in gateways}


def _walk(roots: dict[str, Any], skipped: Container[int]) -> Iterator[tuple[str, Any, str]]:
    """Yields each root's name with what it reaches, and the name of the first root to reach that.

    The nearest come first, and only the first root to reach an object goes on into it.
    """
    first: dict[int, str] = {}
    pending, kept = deque(roots.items()), []
    while pending:
        name, value = pending.popleft()
        if id(value) in skipped or issubclass(type(value), ModuleType):
            continue
        is_new = id(value) not in first
        yield name, value, first.setdefault(id(value), name)
        if is_new and not _is_librarys(value):
            kept.append(value)  # So that no id is used again.
            # Numbers, strings, NumPy's arrays and tuples of those are untracked. No tensor is.
            pending.extend((name, v) for v in filter(gc.is_tracked, gc.get_referents(value)))


def _is_librarys(value: Any) -> bool:
    """Returns whether it is a class or top-level function from outside the notebook."""
    if type(value) is FunctionType:
        return value.__module__ != "__main__" and not value.__closure__
    is_class = issubclass(type(value), type)
    return is_class and type.__getattribute__(value, "__dict__").get("__module__") != "__main__"


def blocks_of(value: Any, is_suspended: bool = False) -> list[Block]:
    """Returns the GPU memory that a value is, without what it merely refers to."""
    is_container = type(value) is list or type(value) is dict or type(value) is tuple
    for framework in () if is_container else frameworks.registered:  # There may be millions.
        with suppress(Exception):  # A tensor that is deleted or sparse has no memory to show.
            if blocks := framework.blocks(value, is_suspended):
                return blocks
    return []


def holders(is_suspended: bool = False) -> list[Holder]:
    """Returns those that hold GPU memory, the largest first. It resumes no suspended process."""
    roots, seen = _roots(), set[int]()
    found: list[tuple[Block, str]] = []
    others: defaultdict[str, dict[str, None]] = defaultdict(dict)
    tensors: set[int] = set()
    for name, value, first in _walk(roots, _gateways()):
        if id(value) not in seen:
            seen.add(id(value))
            if blocks := blocks_of(value, is_suspended):
                tensors.add(id(value))
                found += [(block, name) for block in blocks]
        elif name != first and (id(value) in tensors or value is roots[first]):
            others[first][name] = None
    sizes, end, covering = Counter[str](), 0, ""
    for (address, size), name in sorted(found, key=lambda one: (one[0].address, -one[0].size)):
        if address < end and name != covering:  # A view.
            others[covering][name] = None
        if address + size > end:
            sizes[name] += address + size - max(address, end)
            end, covering = address + size, name
    return [Holder(name, size, list(others[name])) for name, size in sizes.most_common()]


def names_holding(objects: Collection[Any]) -> list[str]:
    """Returns the variables that reach these objects most directly."""
    wanted = set(map(id, objects))
    found = _walk(_roots(), _gateways())
    return list(dict.fromkeys(first for _, value, first in found if id(value) in wanted))


def sole_holders(values: Iterable[Any]) -> set[int]:
    """Returns the ids of those values that reach GPU memory which the notebook does not reach."""
    roots = {name: value for name, value in _roots().items() if name != TRACEBACK}
    reached = _gateways()
    reached |= {id(value): value for _, value, _ in _walk(roots, reached)}
    # Each value gets a walk of its own, so what is found to be harmless is not entered again.
    holding = set()
    for value in values:
        found = {id(one): one for _, one, _ in _walk({"": value}, reached)}
        if any(map(blocks_of, found.values())):
            holding.add(id(value))
        else:
            reached |= found
    return holding


def largest() -> str:
    """Returns a sentence that names the largest variables, or "" if none holds as much as a MiB."""
    named = [f"{h.name} ({format_size(h.size)})" for h in holders()[:3] if h.size >= MIB]
    return printable(f"The largest variables: {', '.join(named)}.") if named else ""


def table(found: list[Holder], rest: dict[str, int], total: int, heading: str) -> str:
    """Returns a row for each holder and each of the `rest`, whose last makes up the `total`."""
    rows, small = [], [holder for holder in found if holder.size < MIB // 2]
    for name, size, others in found[: len(found) - len(small)]:
        more = f" and {len(others) - 3} more" * (len(others) > 3)
        also = f"  (also held by {', '.join(others[:3])}{more})" if others else ""
        rows.append((round(size / MIB), name + also))
    if small:
        names = ", ".join(holder.name for holder in small[:5]) + ", ..." * (len(small) > 5)
        rows.append((round(sum(holder.size for holder in small) / MIB), names))
    *parts, (last, _) = rest.items()
    rows += [(round(size / MIB), label) for label, size in parts if size >= MIB // 2]
    rows.append((max(0, total // MIB - sum(mib for mib, _ in rows)), last))
    rows.append((sum(mib for mib, _ in rows), heading))
    # A key of `globals()` may be any string.
    return "\n".join(f"{mib:>7,} MiB  {printable(label)}" for mib, label in rows)
