"""Runs a small notebook in one worker, and with a new worker for each cell."""

import textwrap
from difflib import ndiff

IMPORTS = "import random, numpy as np, tensorflow as tf\nfrom tensorflow import keras\n"
SEED = "keras.utils.set_random_seed(7)\n"
SHOW = "show = lambda ds, n=40: print([str(x) for x in ds.take(n).as_numpy_iterator()])\n"


def split(notebook, seeded=True):
    """Cells are separated by a line of three dashes."""
    cells = textwrap.dedent(notebook).split("\n---\n")
    return [IMPORTS + SEED * seeded + SHOW + cells[0], *cells[1:]]


def apart(kernel, notebook, seeded=True):
    """The result of each cell, in a worker of its own."""
    return [kernel.isolated(cell) for cell in split(notebook, seeded)]


def assert_same(kernel, notebook):
    """The cells print what they print in one process, and give no notice."""
    together = kernel.isolated("\n".join(split(notebook)), "out=none").stdout
    results = apart(kernel, notebook)
    assert together.strip()
    printed = "".join(result.stdout for result in results)
    said = "".join(result.stderr for result in results)
    assert "tfalloc" not in said, said
    assert printed == together, "\n".join(ndiff(together.splitlines(), printed.splitlines()))
