"""One function call in a worker."""

import os

import numpy as np
import pytest

from tfalloc_magic.errors import TravelError
from tfalloc_magic.isolation.values import buffers

pytestmark = pytest.mark.core


def test_a_call_takes_its_globals_and_changes_nothing_in_the_caller(nb):
    nb.run("""
        log, rate = [], 2
        class Box:
            made = 0
            def size(self): return rate
        def f(items, *, extra):
            log.append(1); items.append(1); Box.made += 1
            return Box(), Box().size() + len(items) + extra, lambda: rate
        items = []
    """)
    assert nb.call("f, (items,), {'extra': 10}") == []
    nb.run("rate = 3")
    assert nb.eval("(type(result[0]) is Box, result[1], result[2]())") == (True, 13, 3)
    assert nb.eval("(log, items, Box.made)") == ([], [], 0)


def test_each_call_draws_its_own_random_numbers(nb):
    nb.run(
        "import numpy as np, random; np.random.seed(0)\n"
        "f = lambda: (np.random.rand(), random.random())"
    )
    draws = [(nb.call("f, (), {}"), nb.eval("result"))[1] for _ in range(2)]
    assert len({*draws[0], *draws[1]}) == 4


def test_what_cannot_be_transferred_is_named(nb):
    nb.run("def f(lines): return 1, (i for i in 'a')")
    notices = nb.call("f, ((i for i in 'a'),), {}")
    assert [notice.split(":")[0] for notice in notices] == [
        "argument 1 (generator) could not go to the worker",
        "A generator in the result did not come back",
    ]
    assert nb.eval("result[0]") == 1


def test_an_error_comes_back_with_its_class_chain_and_traceback(nb):
    nb.run("""
        import traceback
        class Oops(Exception):
            def __init__(self, a, b): super().__init__(a + b); self.lines = (i for i in 'a')
        def f():
            try: open('missing')
            except OSError as cause: raise Oops('a', 'b') from cause  # Here.
    """)
    nb.call("f, (), {}")
    assert nb.eval("(type(error) is Oops, str(error), error.__cause__.filename)") == (
        (True, "ab", "missing")
    )
    assert "# Here." in nb.eval("''.join(traceback.format_exception(error))")


def test_tensorflows_results_and_errors_do_not_load_it_in_the_caller(tf_nb):
    tf_nb.run("def make(): return tf.Variable(2.), tf.ones(2)\ndef fail(v): tf.reshape(v, [7])")
    tf_nb.call("make, (), {}")
    assert tf_nb.eval("(repr(result[0])[:16], result[1].tolist())") == ("<parked Variable", [1, 1])
    tf_nb.call("fail, (result[0],), {}")
    assert tf_nb.eval("[cls.__name__ for cls in type(error).__mro__[:3]]") == (
        ["InvalidArgumentError", "OpError", "Exception"]
    )
    assert "reshape" in tf_nb.eval("str(error)")


def test_a_large_argument_of_many_calls_is_written_once_and_stays_current():
    shared, array = buffers.SharedBuffers(), np.zeros(buffers.LARGE, "u1")
    descriptors = len(os.listdir("/proc/self/fd"))

    def send(array):
        payload, _ = buffers.pack(None, [shared.copy_of(array.data)], shared)
        return os.fstat(payload.fds[0]).st_ino, buffers.unpack(payload)[1][0][0]

    first = send(array)
    for _ in range(30):
        send(np.ones(buffers.LARGE, "u1"))
        assert send(array) == first
    assert len(os.listdir("/proc/self/fd")) <= descriptors + shared.LIMIT
    array[0] = 7
    assert send(array)[1] == 7
    shared.close()
    assert len(os.listdir("/proc/self/fd")) == descriptors


@pytest.mark.parametrize("size", [buffers.LARGE // 2, buffers.LARGE])
def test_a_payload_that_is_cut_short_is_an_error_and_is_closed(size):
    payload, _ = buffers.pack(None, [memoryview(bytes(size))])
    os.ftruncate(payload.fds[0], size // 2)
    with pytest.raises(TravelError, match="cut short"):
        buffers.unpack(payload)
    assert payload.fds == []
