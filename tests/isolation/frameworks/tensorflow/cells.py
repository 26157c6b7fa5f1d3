"""Runs a small notebook in one worker, and with a new worker for each cell."""

import re
import textwrap
from difflib import ndiff

# A value that is built on first use gives its notice on stderr, while the cell runs.
_LISTEN = """\
__import__("warnings").simplefilter("ignore")
__import__("sys").stderr = __import__("sys").stdout
"""
_OPENING = """\
keras.utils.set_random_seed(7)
show = lambda ds: print([str(x) for x in ds.take(40).as_numpy_iterator()])
"""
NOTICE = re.compile(r"^tfalloc: (.*)\n", re.MULTILINE)


def split(notebook):
    """Returns the cells of a notebook, which a line of three dashes separates."""
    return (_OPENING + textwrap.dedent(notebook)).split("\n---\n")


def run(nb, cell, **options):
    """Runs one isolated cell. The result's `said` has its notices, and `stdout` all the rest."""
    trip = nb.isolated(_LISTEN + textwrap.dedent(cell), **options)
    trip.said = "\n".join([*trip.notices, *NOTICE.findall(trip.stdout)])
    trip.stdout = NOTICE.sub("", trip.stdout)
    return trip


def apart(nb, notebook):
    """Returns what each cell printed and said, in a worker of its own."""
    return [run(nb, cell) for cell in split(notebook)]


def assert_same(nb, notebook):
    """Asserts that the cells print what they print in one process, and give no notice."""
    together = run(nb, "\n".join(split(notebook)), park=False).stdout
    nb.worker.close()
    nb.worker = None
    trips = apart(nb, notebook)
    printed, said = "".join(trip.stdout for trip in trips), "".join(trip.said for trip in trips)
    assert together.strip()
    assert not said, said
    assert printed == together, "\n".join(ndiff(together.splitlines(), printed.splitlines()))
