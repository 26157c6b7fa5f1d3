"""What Datasets and tf.functions do when a private name is gone, and when the patches are."""

import contextlib
import re
import textwrap
from typing import NamedTuple

import pytest

from tests.isolation.frameworks.tensorflow.cells import NOTICE, run
from tests.isolation.frameworks.tensorflow.data_renames import DECLARED
from tests.isolation.notebook import Notebook

_OPENING = """
import sys, tensorflow as tf
from tfalloc_magic.errors import TravelError
D, plain = tf.data.Dataset, tf.autograph.experimental.do_not_convert
unrelated, one = tf.Variable(3), tf.constant(1)
items = lambda ds: list(ds.as_numpy_iterator())
def show(use):
    try:
        print(use())
    except TravelError:
        print("placeholder")
"""
_RENAME = """
import sys
from tests.isolation.frameworks.tensorflow.data_renames import rename
sys.stderr = sys.stdout
rename({!r})
"""


class Case(NamedTuple):
    """Values that depend on some names: a cell that makes and uses them, and their next use."""

    names: str
    make: str
    use: str

    def first(self):
        return f"scale = [2]\n{textwrap.dedent(self.make)}\nscale[0] = 5"

    def later(self):
        return f"print(unrelated.numpy()); show(lambda: ({self.use}))"


_CASES = [
    Case(
        """DATASET_NEW DATASET_INIT SHUFFLE_OP NEW_SEED_GENERATOR GET_SEED SHUFFLE SEED SEED2
        RESHUFFLE ITERATOR_RESOURCE""",
        "ds = D.range(6).shuffle(6, seed=1); print(items(ds))",
        "items(ds)",
    ),
    Case(
        "RANDOM RERANDOMIZE",
        "ds = D.random(1, rerandomize_each_iteration=True).take(1); print(items(ds))",
        "items(ds)",
    ),
    Case(
        "CACHE CACHE_FILE INPUTS",
        "ds = D.range(6).shuffle(6, seed=1).cache(); print(items(ds))",
        "items(ds)",
    ),
    Case(
        "ONE_TENSOR SLICES LIST TENSORS NEST",
        """
        listed = tf.data.experimental.from_list([3])
        ds = D.zip(D.from_tensor_slices([1]), D.from_tensors(2), listed)
        """,
        "items(ds)",
    ),
    Case(
        "SERIALIZED_GRAPH VARIANT_DATASET",
        "ds = next(iter(D.range(2).window(2)))",
        "items(ds)",
    ),
    Case(
        "TO_PROTO FROM_PROTO",
        "options = tf.data.Options(); options.deterministic = True",
        "options.deterministic",
    ),
    Case(
        """WRAPPER WRAPPED INPUT_STRUCTURE DEBUG_MODE TO_TENSORS FROM_TENSORS LOAD_LIBRARY CALL_FLAT
        INNER_FUNCTION""",
        "ds = D.range(2).map(plain(lambda x: x * scale[0]))",
        "items(ds)",
    ),
    Case(
        "ITERATOR ITERATOR_DATASET INNER_ITERATOR BUFFER_SIZE",
        "it = D.range(6).shuffle(6, seed=1).as_numpy_iterator(); print(next(it))",
        "next(it)",
    ),
    Case(
        "FROM_GENERATOR CREATE_ITERATOR NEXT_ELEMENT",
        # TensorFlow can deadlock when it frees a generator's iterator that has a tuning thread.
        """
        options = tf.data.Options()
        options.autotune.enabled = options.experimental_optimization.inject_prefetch = False
        it = iter(D.from_generator(lambda: range(4), tf.int32).with_options(options))
        print(next(it))
        """,
        "next(it)",
    ),
    Case(
        """FUNCTION RESTORED_FUNCTION MAKE_DECORATOR TRACES TRACING_OPTIONS COMPILATION TRACE_TYPES
        TRACE_TYPE_OF FUNCTION_TYPE ENCODE_STRUCTURE SAVED_OBJECTS VARIABLE_ACCESSED
        COPY_HANDLE_DATA autograph jit_compile reduce_retracing experimental_autograph_options
        experimental_attributes CONTEXT""",
        "f = tf.function(plain(lambda x: x[0] * unrelated * scale[0])); print(f([one]))",
        "f([one])",
    ),
    Case(
        "TRACKABLE UNREAD_VARIABLE VARIANT_TRACKER",
        """
        table = tf.lookup.experimental.MutableHashTable(tf.int32, tf.int32, 7)
        f = tf.function(plain(lambda: table.lookup(one) * scale[0]))
        print(f())
        """,
        "f()",
    ),
    Case(
        "CONCRETE_FUNCTION",
        "f = tf.function(plain(lambda: one * scale[0])).get_concrete_function()",
        "f()",
    ),
    Case(
        "BIND_METHOD METHOD_TARGET BOUND_METHODS",
        """
        class Model:
            @tf.function(autograph=False)
            def call(self):
                return one * scale[0]
        model = Model()
        method = model.call
        print(method())
        """,
        "model.call(), method()",
    ),
]
_CASE_OF = {name: case for case in _CASES for name in case.names.split()}


class Loss(NamedTuple):
    """What the user is told when one of some names is gone, and what their next use then gives."""

    names: str
    notice: str
    result: str


_GONE = "gone is missing or has changed in the installed version"
_SAME, _REFUSED = "as in one process", "placeholder"
_TRACED_AGAIN, _FIRST_ORDER, _REFILLED = "traced again", "first order", "second order"
_LOSSES = [
    Loss("CONTEXT TENSORS NEST", "", _SAME),
    Loss(
        "RESTORED_FUNCTION METHOD_TARGET ONE_TENSOR SLICES LIST SHUFFLE RANDOM",
        f"{_GONE}, so values that use a gone may not be transferred exactly",
        _SAME,
    ),
    Loss("MAKE_DECORATOR", "does not show its Python function's signature", _SAME),
    Loss(
        "autograph jit_compile reduce_retracing experimental_autograph_options "
        "experimental_attributes",
        f"{_GONE}, so a tf.function has the default for",
        _SAME,
    ),
    Loss("FROM_GENERATOR", "Datasets from `from_generator` may not be transferred", _SAME),
    Loss("SHUFFLE_OP NEW_SEED_GENERATOR", "with a large buffer is slow", _SAME),
    Loss("GET_SEED", "a shuffled Dataset may get other seeds", _SAME),
    Loss("DEBUG_MODE", "may fail in tf.data's debug mode", _SAME),
    Loss(
        """FUNCTION CONCRETE_FUNCTION BIND_METHOD BOUND_METHODS SERIALIZED_GRAPH VARIANT_DATASET
        TO_PROTO BUFFER_SIZE ITERATOR ITERATOR_DATASET INNER_ITERATOR""",
        f"could not go to the worker: .*{_GONE}",
        _REFUSED,
    ),
    Loss("FROM_PROTO", f"options did not arrive: .*{_GONE}", _REFUSED),
    Loss("CREATE_ITERATOR NEXT_ELEMENT", "this iterator's position is not known", _REFUSED),
    Loss("TRACES TRACE_TYPES", f"{_GONE}, so a tf.function loses its traces", _TRACED_AGAIN),
    Loss(
        "TRACING_OPTIONS COMPILATION TRACE_TYPE_OF FUNCTION_TYPE",
        f"has lost a trace .*{_GONE}",
        _TRACED_AGAIN,
    ),
    Loss(
        """ENCODE_STRUCTURE SAVED_OBJECTS TRACKABLE UNREAD_VARIABLE VARIANT_TRACKER COPY_HANDLE_DATA
        VARIABLE_ACCESSED""",
        "had to be traced again, and froze other values",
        _TRACED_AGAIN,
    ),
    Loss(
        "LOAD_LIBRARY CALL_FLAT TO_TENSORS FROM_TENSORS WRAPPED INPUT_STRUCTURE",
        "A Dataset had to trace <lambda> again, and froze other values",
        _TRACED_AGAIN,
    ),
    Loss("INNER_FUNCTION WRAPPER", f"{_GONE}, so functions are traced again", _TRACED_AGAIN),
    Loss("DATASET_NEW DATASET_INIT SEED SEED2", "its shuffled order starts anew", _FIRST_ORDER),
    Loss(
        "RESHUFFLE RERANDOMIZE ITERATOR_RESOURCE",
        f"{_GONE}, so a shuffle or a cache starts anew",
        _FIRST_ORDER,
    ),
    Loss("INPUTS CACHE_FILE", f"{_GONE}, so a shuffle or a cache starts anew", _REFILLED),
    Loss("CACHE", f"{_GONE}, so values that use a gone may not be transferred", _REFILLED),
]
_LOSS_OF = {name: loss for loss in _LOSSES for name in loss.names.split()}


def results_in_one_process(nb, case):
    """Returns what the case's first cell prints, and what its use prints for each `Loss.result`."""
    first, results = nb.run(case.first()), {_SAME: nb.run(case.later())}
    nb.run(case.first().replace("scale = [2]", "scale = [5]"))
    results[_TRACED_AGAIN] = nb.run(case.later())
    results[_FIRST_ORDER] = f"3\n{first}"
    nb.run(case.first().replace(".cache()", ""))
    results[_REFILLED] = nb.run(case.later())
    return first, results | {_REFUSED: "3\nplaceholder\n"}


@pytest.fixture(scope="module")
def notebook(tensorflow_server, tmp_path_factory):
    """One kernel with TensorFlow and one worker for all names, since new ones start slowly."""
    folder = tmp_path_factory.mktemp("fallbacks")
    with contextlib.closing(Notebook(tensorflow_server, tensorflow_server, folder)) as nb:
        nb.run(_OPENING)
        nb.expected = {case: results_in_one_process(nb, case) for case in _CASES}
        nb.isolated("", park=False)
        yield nb


@pytest.mark.parametrize("name", DECLARED)
def test_a_missing_name_changes_nothing_in_silence(notebook, name):
    case, loss = _CASE_OF[name], _LOSS_OF[name]
    expected_first, results = notebook.expected[case]
    said = notebook.run(_RENAME.format(name))
    notebook.worker.run(_RENAME.format(name))
    # New links, or the values of all the earlier names would be compared again.
    notebook.kernel.call("open_link", False)
    notebook.worker.call("open_link", True)

    first = notebook.run(f"sys.stderr = sys.stdout\n{case.first()}")
    assert NOTICE.sub("", first) == expected_first
    trip = run(notebook, case.later(), park=False)
    # The kernel's stream also has what it said while it was sending.
    said += trip.said + notebook.run("print(sys.stderr.getvalue())")

    assert trip.stdout == results[loss.result]
    assert re.search(loss.notice, said) if loss.notice else not (trip.said or "tfalloc:" in said)


@pytest.mark.core
def test_uninstalling_restores_what_it_safely_can_and_datasets_work_on(
    new_notebook, tensorflow_server
):
    nb = new_notebook(tensorflow_server, tensorflow_server)
    nb.run("""
        import tensorflow as tf
        from tfalloc_magic.system import patches
        from tfalloc_magic.isolation.frameworks.tensorflow.recording import FEATURES
        def make():
            shuffled = tf.data.Dataset.range(9).shuffle(9, seed=1)
            generated = tf.data.Dataset.from_generator(lambda: range(9), tf.int32)
            return shuffled, generated
        before, twin = make()[0], make()[0]
        it = iter(make()[1])
        originals = {str(p.target): (p.target, getattr(p.target(), "__wrapped__", None))
                     for feature in FEATURES for p in feature.patches}
        patches.uninstall()
        kept = sorted(target.path for target, old in originals.values() if target() is not old)
        after, generated = make()
        next(it), list(before), list(after), list(twin)
        patches.install(*FEATURES)
    """)
    assert nb.eval("kept") == ["DatasetV2.__init__", "DatasetV2.__new__", "_from_generator"]
    second_order = nb.run("print(*map(int, twin))")
    trip = run(nb, "for ds in before, after, generated: print(*map(int, ds))", only=())
    assert (trip.stdout, trip.said) == (second_order * 2 + "0 1 2 3 4 5 6 7 8\n", "")
    assert "position is not known" in run(nb, "'it' in globals() or it", only=()).said
