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
_LEAST = MIB // 2
"""Fewer bytes would show as 0 MiB."""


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


def _walk(roots: dict[str, Any], skipped: Container[int]) -> Iterator[tuple[str, Any, int]]:
    """Yields each root's name with what it reaches, and the id of what refers to that, or else 0.

    The nearest come first, and only the first root to reach an object goes on into it.
    """
    entered: dict[int, Any] = {}  # It keeps them, so that no id is used again.
    pending = deque((name, value, 0) for name, value in roots.items())
    while pending:
        name, value, _ = step = pending.popleft()
        if id(value) in skipped or issubclass(type(value), ModuleType):
            continue
        yield step
        if (key := id(value)) not in entered and not _is_librarys(value):
            entered[key] = value
            # Numbers, strings, NumPy's arrays and tuples of those are untracked. No tensor is.
            pending.extend((name, v, key) for v in filter(gc.is_tracked, gc.get_referents(value)))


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
    found: list[tuple[Block, str]] = []
    firsts: dict[int, tuple[str, int]] = {}  # By id: the first root to reach it, and from where.
    within, reached_again = Counter[int](), []  # By id: the bytes that were found by way of it.
    for name, value, referrer in _walk(_roots(), _gateways()):
        if id(value) not in firsts:
            firsts[id(value)] = name, referrer
            for block in blocks_of(value, is_suspended):
                found.append((block, name))
                within[id(value)] += block.size
        elif firsts[id(value)][0] != name:
            reached_again.append((id(value), name))
    for key, (_, referrer) in reversed(firsts.items()):
        if key in within:
            within[referrer] += within[key]
    shared: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for key, name in dict.fromkeys(reached_again):
        shared[firsts[key][0]][name] += within[key]
    sizes, end, covering = Counter[str](), 0, ""
    for (address, size), name in sorted(found, key=lambda one: (one[0].address, -one[0].size)):
        if address < end and name != covering:  # A view.
            shared[covering][name] += size
        if address + size > end:
            sizes[name] += address + size - max(address, end)
            end, covering = address + size, name
    # Unrelated values share scraps, such as TensorFlow's cached scalars.
    return [
        Holder(name, size, [other for other, part in shared[name].items() if part >= _LEAST])
        for name, size in sizes.most_common()
    ]


def names_holding(objects: Collection[Any]) -> list[str]:
    """Returns the variables that reach these objects most directly."""
    wanted, firsts = set(map(id, objects)), dict[int, str]()
    for name, value, _ in _walk(_roots(), _gateways()):
        if id(value) in wanted:
            firsts.setdefault(id(value), name)
    return list(dict.fromkeys(firsts.values()))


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
    rows, small = [], [holder for holder in found if holder.size < _LEAST]
    for name, size, others in found[: len(found) - len(small)]:
        more = f" and {len(others) - 3} more" * (len(others) > 3)
        also = f"  (also held by {', '.join(others[:3])}{more})" if others else ""
        rows.append((round(size / MIB), name + also))
    if small:
        names = ", ".join(holder.name for holder in small[:5]) + ", ..." * (len(small) > 5)
        rows.append((round(sum(holder.size for holder in small) / MIB), names))
    *parts, (last, _) = rest.items()
    rows += [(round(size / MIB), label) for label, size in parts if size >= _LEAST]
    rows.append((max(0, total // MIB - sum(mib for mib, _ in rows)), last))
    rows.append((sum(mib for mib, _ in rows), heading))
    # A key of `globals()` may be any string.
    return "\n".join(f"{mib:>7,} MiB  {printable(label)}" for mib, label in rows)
