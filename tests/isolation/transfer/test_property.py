"""For generated cells, an isolated run leaves the same variables as an ordinary one."""

import contextlib
import types
from collections import deque

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tfalloc_magic.isolation.state import carried, process_state
from tfalloc_magic.isolation.transfer import batching
from tfalloc_magic.isolation.transfer.link import KernelLink
from tfalloc_magic.isolation.transfer.worker_link import WorkerLink

PRELUDE = """
import numpy as np
from collections import deque
from types import SimpleNamespace as Box
def put(target, value):
    if isinstance(target, np.ndarray): target += 1
    elif isinstance(target, dict): target[len(target) % 3] = value
    elif isinstance(target, Box): target.held = value
    else: target.append(value)
def first(target):
    if isinstance(target, np.ndarray): return target[1:]
    return next(iter(target.values() if isinstance(target, dict) else target))
def closure(held):
    def swap(new):
        nonlocal held
        held, old = new, held
        return old
    return swap
a, b, c, d = [[], [{}]], {0: [np.arange(2)], 1: Box(held=[])}, np.arange(4), Box()
"""

names = st.sampled_from("abcd")
LEAVES = ["1", "'s'", "None", "[]", "{}", "np.arange(3)", "deque([1], 2)", "{1}", "Box()"]
SHAPES = ["[{}, {}]", "({}, {})", "{{0: {}, 1: {}}}", "Box(held={})", "first({})", "closure({})"]
values = st.recursive(
    names | names | st.sampled_from(LEAVES),
    lambda inner: st.builds(str.format, st.sampled_from(SHAPES), inner, inner),
    max_leaves=4,
)
STATEMENTS = [
    "{0} = {2}",
    "{0} = {1} = {2}",
    "{0}, {1} = {1}, {0}",
    "del {0}",
    "put({0}, {2})",
    "put(first({0}), {2})",
    "put(first(first({0})), {2})",
    "{0} = list({1})[::-1]",
    "{0}.clear()",
    "{0} += [{2}]",
    "{0} = {1}({2})",
    "def {0}(_): return {1}",
    "def {0}(new):\n    global {1}\n    {1} = new",
    "if len({0}) > 1: {1} = {2}",
    "for {0} in list({1}): put({0}, 1)",
]
statements = st.builds(str.format, st.sampled_from(STATEMENTS), names, names, values)
cells = st.lists(statements, min_size=1, max_size=4).map("\n".join)


def portrait(namespace):
    """The variables, with each mutable object numbered so that aliases must match too."""
    numbers = {}

    def draw(value):
        if isinstance(value, tuple):
            return tuple(map(draw, value))
        if value is None or isinstance(value, int | str | np.generic):
            return value
        if id(value) in numbers:
            return "see", numbers[id(value)]
        numbers[id(value)] = len(numbers)
        if isinstance(value, types.FunctionType):
            assert value.__globals__ is namespace
            parts = [value.__name__, *(cell.cell_contents for cell in value.__closure__ or ())]
        elif isinstance(value, np.ndarray):
            parts = value.tolist()
        elif isinstance(value, list | set | deque):
            parts = value
        else:
            parts = (value if isinstance(value, dict) else vars(value)).items()
        return type(value).__name__, [draw(part) for part in parts]

    return {name: draw(namespace[name]) for name in "abcd" if name in namespace}


def run(source, namespace):
    with contextlib.suppress(Exception):  # What it did until then counts.
        exec(source, namespace)


@pytest.fixture(scope="module", autouse=True)
def without_process_state():
    """Both ends are in this process, whose random streams and settings must be left alone."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(process_state, "capture", dict)
        patch.setattr(process_state, "restore", lambda state: None)
        # No cell here patches a library, and searching all that pytest has imported is slow.
        patch.setattr(carried, "catch_up", lambda namespace: None)
        yield


PLACES = ["kernel", "new worker", "kept worker", "kept worker, nothing returned"]


@pytest.fixture(scope="module", params=[None, 1, 4], ids=["records", "batches", "both"])
def batch_size(request):
    """Makes small values go in batches, as large ones do."""
    with pytest.MonkeyPatch.context() as patch:
        if request.param:
            patch.setattr(batching, "MIN_SIZE", request.param)
            patch.setattr(batching, "MIN_LENGTH", 1)
        yield


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.sampled_from(PLACES), cells), min_size=1, max_size=6))
def test_isolated_cells_leave_the_same_variables_as_ordinary_ones(batch_size, notebook):
    ordinary, kernel = {"__name__": "__main__"}, {"__name__": "__main__"}
    exec(PRELUDE, ordinary)
    exec(PRELUDE, kernel)
    link = end = None
    for place, source in [*notebook, ("new worker", "pass")]:
        run(source, ordinary)
        if place == "kernel":
            if link:
                assert link.receive(end.send_changes()) == []
            run(source, kernel)
            continue
        if link is None:
            link, end = KernelLink(kernel), WorkerLink({"__name__": "__main__"})
        payload, notices = link.send_inputs(source)
        assert notices + end.receive(payload) == []
        run(source, end.namespace)
        if place != "kept worker, nothing returned":
            send = end.send_final if place == "new worker" else end.send_changes
            assert link.receive(send()) == []
            assert portrait(kernel) == portrait(ordinary)
        if place == "new worker":
            link = None
