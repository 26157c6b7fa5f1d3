"""Has a notebook's workers hash strings as its kernel does, or else tells the cell that hashes one.

Python takes a seed from PYTHONHASHSEED as it starts. Without one it draws a secret that no other
process can be given. The workers then share a seed of their own.
"""

import dis
import functools
import os
import sys
from collections.abc import Callable
from types import CodeType
from typing import Any

from tfalloc_magic.isolation import activity
from tfalloc_magic.system import patches, procfs
from tfalloc_magic.system.notices import say_once
from tfalloc_magic.system.private_names import Member

_VARIABLE = "PYTHONHASHSEED"
_SPARE_SEED = str(int.from_bytes(os.urandom(4), "little"))
SAMPLE = hash("tfalloc")
"""Two processes that agree on this hash all strings alike."""


@functools.cache
def environment() -> dict[str, str]:
    """Returns the variable with which to start every worker of this process."""
    # Many notebooks set the variable in a cell, which is too late to have any effect on them.
    seed = procfs.environment_at_start().get(_VARIABLE, "")
    return {_VARIABLE: seed if seed.strip().isdigit() else _SPARE_SEED}


def follow(owners_sample: int) -> None:
    """Watches `hash` in a worker whose owner hashes in another way."""
    if owners_sample != SAMPLE:
        patches.install(_FEATURE)


def _watching(original: Callable[[Any], int]) -> Callable[[Any], int]:
    @functools.wraps(original)
    def watched(value: Any, /) -> int:
        __tracebackhide__ = True
        result, caller = original(value), sys._getframe(1)
        # Tables and caches hash all the time, and keep the number to themselves.
        if caller.f_code.co_name != "__hash__" and _holds_text(value):
            is_users = activity.is_users(caller.f_globals)
            if is_users or caller.f_lineno in _lines_with_modulo(caller.f_code):
                say_once(
                    "hash() of a string is the same in all of this notebook's workers, but not in "
                    f"its kernel. To make them agree, start Jupyter with {_VARIABLE}=1."
                )
        return result

    return watched


def _holds_text(value: Any) -> bool:
    is_compound = isinstance(value, tuple | frozenset)
    return any(map(_holds_text, value)) if is_compound else isinstance(value, str | bytes)


@functools.lru_cache(maxsize=256)
def _lines_with_modulo(code: CodeType) -> set[int | None]:
    """Returns the lines on which a library may turn a hash into a bucket, as `one_hot` does."""
    steps = dis.get_instructions(code)
    offsets = [s.offset for s in steps if s.argrepr == "%" or s.opname == "BINARY_MODULO"]
    return {line for start, end, line in code.co_lines() if any(start <= o < end for o in offsets)}


_FEATURE = patches.Feature(
    "hash() may differ from the kernel's with no notice",
    [patches.Patch(Member("builtins", "hash"), _watching)],
)
