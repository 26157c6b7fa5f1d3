"""Holds the values that each process makes for itself, by running a set-up cell.

They are transferred by name, as a library's members are. So `db` is the kernel's connection in the
kernel and the worker's in a worker, in whatever holds it.
"""

from types import SimpleNamespace

table = SimpleNamespace()


def names_by_id() -> dict[int, tuple[str, str]]:
    """Returns the module and the path under which each of them is found."""
    return {id(value): (__name__, f"table.{key}") for key, value in vars(table).items()}
