"""Fetches a variable that a cell's code did not name, when a library asks `__main__` for it.

`pickle.load` finds a notebook's classes in that way. Python has no such hook for a plain name.
"""

import sys
import threading
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def fetching(fetch: Callable[[str], None]) -> Iterator[None]:
    """Calls `fetch` once for each attribute of `__main__` that the block misses."""
    main, asked = sys.modules["__main__"], set[str]()

    def find(_: object, name: str) -> Any:
        # Only the main thread may read the worker's channel.
        can_ask = threading.current_thread() is threading.main_thread()
        if can_ask and not name.startswith("__") and name not in asked:
            asked.add(name)
            fetch(name)
        if name in vars(main):
            return vars(main)[name]
        raise AttributeError(f"module '__main__' has no attribute {name!r}")

    # A function `__getattr__` in the module would be one of the notebook's variables. IPython 9
    # has a class of its own for the module, whose `__setattr__` would make `__class__` one too.
    before = type(main)
    hooked = type(before.__name__, (before,), {"__getattr__": find, "__slots__": ()})
    types.ModuleType.__setattr__(main, "__class__", hooked)
    try:
        yield
    finally:
        types.ModuleType.__setattr__(main, "__class__", before)
