"""Converts the ids by which Keras's optimizers know variables, so that they hold in any process.

On TensorFlow an id is a name that counts a process's variables. On other backends it is `id()`.
"""

import functools
import gc
import os
import sys
import uuid
from collections.abc import Callable, Iterable
from typing import Any


@functools.cache
def _process_mark(pid: int) -> str:
    """Returns a suffix that no other process has. The `pid` gives each fork its own."""
    return f"@{uuid.uuid4().hex[:12]}"


def exported_id(key: Any) -> Any:
    """Makes the id of a tf.Variable unique beyond its own process."""
    return key + _process_mark(os.getpid()) if type(key) is str and "@" not in key else key


def imported_id(key: Any) -> Any:
    """Undoes `exported_id` for a variable that is back in the process which made it."""
    return key.removesuffix(_process_mark(os.getpid())) if type(key) is str else key


def address_exporter(variables: Iterable[Any]) -> Callable[[int], Any]:
    """Returns what replaces an `id()` with its variable, which is likely to be one of these."""
    known = {id(variable): variable for variable in variables}

    def export(address: int) -> Any:
        if address not in known:  # As one that was excluded from weight decay before the first fit.
            kind = sys.modules["keras"].Variable
            known.update((id(one), one) for one in gc.get_objects() if issubclass(type(one), kind))
        return known.get(address)

    return export
