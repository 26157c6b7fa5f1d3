"""A private name of TensorFlow or Keras that has gone costs only its own feature, with a notice."""

import textwrap
from importlib.metadata import version
from typing import NamedTuple

import pytest

from tests.isolation.frameworks.tensorflow import renames
from tfalloc_magic.isolation.frameworks.tensorflow._compat import keras

KERAS_2 = version("keras").startswith("2.")
IMPORTS = "import numpy as np, tensorflow as tf; from tensorflow import keras\n"
UNRELATED = """
tf.config.experimental.enable_tensor_float_32_execution(False)
others = [tf.constant(1), tf.Variable(2)]
"""
SHOW = """
print([int(one) for one in others], tf.config.experimental.tensor_float_32_execution_enabled())
try:
    {}
except Exception:  # What was lost may fail, since the user has been told.
    pass
"""


class Case(NamedTuple):
    """The constants of _compat that are needed to take what `make` leaves to where `show` runs."""

    constants: str
    make: str
    show: str


ID_TABLES = Case(
    """FUNCTION NODE_KEYS OPERATIONS TRACKER STORED_IDS STORES LOSS_IDS LOSSES NODE_2 INPUT_IDS_2
    OUTPUT_IDS_2 IDS_AND_INDICES_2 ARGUMENTS_2 FUNCTIONAL_2 USAGE_COUNTS_2 COUNT_USAGE_2
    WITHOUT_TRACKING_2""",
    "i = keras.Input((1,)); value = keras.Model(i, keras.layers.ReLU()(i)); del i",
    "print(value(tf.ones((1, 1))))",
)
OPTIMIZER_TABLES = Case(
    "VARIABLE_INDICES VARIABLE_INDICES_2 SLOTS_2 EXCLUDED_FROM_DECAY",
    """
    v, value = tf.Variable(1.), [keras.optimizers.SGD(.5, .5)]
    if hasattr(keras.backend, 'experimental'): value.append(keras.optimizers.legacy.SGD(.5, .5))
    [one.apply_gradients([(tf.ones(()), v)]) for one in value]
    """,
    "for one in value: one.apply_gradients([(tf.ones(()), v)]); print(v.numpy())",
)
TABLES = {
    "KeyValueTensorInitializer StaticHashTable": "L.StaticHashTable(pairs, -1)",
    "TextFileInitializer": "L.TextFileInitializer('words', tf.string, -2, tf.int64, -1)",
    "StaticVocabularyTable INNER_TABLE INITIALIZER KEY_DTYPE TRACK": (
        "L.StaticVocabularyTable(pairs, 2)"
    ),
    "IdTableWithHashBuckets": "sys.modules[L.StaticHashTable.__module__].IdTableWithHashBuckets"
    "(None, 2)",
    "MutableHashTable": "L.experimental.MutableHashTable(tf.string, tf.int64, 3)",
    "DenseHashTable": "L.experimental.DenseHashTable(tf.string, tf.int64, 3, '', '$', 4)",
}
CASES = [
    ID_TABLES,
    OPTIMIZER_TABLES,
    *(
        Case(
            constants,
            "import sys; L = tf.lookup\n"
            "pairs = L.KeyValueTensorInitializer(['a'], tf.constant([5], tf.int64))\n"
            f"value = {table}",
            "print(value.lookup(tf.constant(['a'])) if hasattr(value, 'lookup') else type(value))",
        )
        for constants, table in TABLES.items()
    ),
    Case(
        """EXECUTION_MODE HANDLE LOGS_PLACEMENT SOFT_PLACEMENT JIT OPTIMIZER_OPTIONS LOGICAL_DEVICES
        IS_DETERMINISTIC SET_DETERMINISTIC DATA_DEBUG_MODE SET_DATA_DEBUG_MODE AUTOGRAPH_VERBOSITY
        NUMERICS_STATE NUMERICS_CALLBACK""",
        """
        tf.config.set_logical_device_configuration(
            tf.config.list_physical_devices()[0], [tf.config.LogicalDeviceConfiguration()] * 2)
        tf.config.experimental.enable_op_determinism(); tf.data.experimental.enable_debug_mode()
        """,
        "print(tf.config.list_logical_devices())",
    ),
    Case(
        "NUMPY_SLICING CONVERSION_MODE SET_CONVERSION_MODE PREFERS_FLOAT32",
        "tf.experimental.numpy.experimental_enable_numpy_behavior(dtype_conversion_mode='all')",
        "print(repr(tf.constant(1) + tf.constant(1.)))",
    ),
    Case(
        "GET_CONTEXT SEED SET_SEED SEED_STREAM",
        "tf.random.set_seed(1); tf.random.uniform([], seed=1); tf.random.uniform([])",
        "print(tf.random.uniform([]))",
    ),
    Case(
        "GET_OP_SEED",
        "tf.random.set_seed(1); tf.random.uniform([], seed=1)",
        "print(tf.random.uniform([], seed=1))",
    ),
    Case(
        "GLOBAL_GENERATOR",
        "value = tf.random.get_global_generator(); value.reset_from_seed(1)",
        "print(value.normal([]), tf.random.get_global_generator().normal([]))",
    ),
    Case(
        "FILE_WRITER FILE_WRITER_INIT WRITER_IS_CLOSED SUMMARY_STATE DEFAULT_WRITER",
        "tf.summary.create_file_writer('logs').set_as_default(step=1)",
        "print(tf.summary.write('loss', 1.))",
    ),
    Case(
        "UNIQUE_ID VARIABLE_PROPERTIES",
        "value = tf.Variable(1., name='v', constraint=abs); key = value._unique_id",
        "print(value, value.trainable, value.constraint, value._unique_id.startswith(key))",
    ),
    Case(
        "WRAPPED_CONTENTS",
        "value = tf.Module(); value.all = [{'v': tf.Variable(1.)}]",
        "print(value.variables)",
    ),
    Case(
        "RECORDING SESSION_IS_CLOSED",
        "with tf.GradientTape() as tape: pass\nvalue = tf.compat.v1.Session()",
        "print(tape.watched_variables(), value.sess_str)",
    ),
    Case(
        """GET_GLOBAL SET_GLOBAL NAME_COUNTERS SEED_GENERATOR DTYPE_POLICY SWITCHES NAME_COUNTERS_2
        OBSERVED_NAMES_2 COUNTERS_BY_GRAPH_2 GET_GRAPH_2 GRAPH_HOLDER_2 GRAPH_2 STREAM_HOLDER_2
        STREAM_2 DTYPE_POLICY_2 CHECKED_DEVICES_2""",
        """
        keras.utils.set_random_seed(1); keras.mixed_precision.set_global_policy('float64')
        keras.layers.ReLU(); keras.Input((1,))
        """,
        "print(keras.layers.ReLU().name, keras.layers.ReLU().dtype, keras.Input((1,)).name)",
    ),
    Case(
        "CUSTOM_NAMES CUSTOM_NAMES_2",
        "@keras.utils.register_keras_serializable('mine')\ndef twice(x): return 2 * x",
        "print(keras.utils.get_registered_name(twice))",
    ),
    Case(
        "IMAGE_INDICES",
        """
        value = keras.preprocessing.image.ImageDataGenerator().flow(
            np.arange(2.).reshape(2, 1, 1, 1), batch_size=1, shuffle=False)
        next(value)
        """,
        "print(next(value))",
    ),
    Case(
        "LAYERS_2 RANDOM_KIND_2 GLOBAL_SEED",
        """
        tf.random.set_seed(1); value = keras.Sequential([keras.layers.Dropout(.5)])
        value.compile(loss='mse'); value.train_on_batch(np.ones((1, 9)), np.ones((1, 9)))
        """,
        "print(value.train_on_batch(np.ones((1, 9)), np.ones((1, 9))))",
    ),
]
CASE_OF = {constant: case for case in CASES for constant in case.constants.split()}


def parameters():
    """Yields each declaration that the installed Keras uses, with the case that needs it."""
    for key, declaration in renames.DECLARED.items():
        constant = key.partition(":")[0]
        owner = getattr(declaration, "owner", None)
        if owner == "":  # Some releases of Keras 3 lack it, so its absence is no fault.
            continue
        if constant == "CONSTRUCTOR_ARGUMENTS":
            if not declaration.name.startswith("_"):
                continue
            constant = owner
        is_of_keras = hasattr(keras, constant)
        for_keras_2 = constant.endswith("_2") or constant == "GLOBAL_SEED"
        for_both = constant in ("EXCLUDED_FROM_DECAY", "IMAGE_INDICES")
        if for_keras_2 == KERAS_2 or for_both or not (is_of_keras or for_keras_2):
            marks = [pytest.mark.core] * for_keras_2
            yield pytest.param(key, CASE_OF[constant], id=key, marks=marks)


class RenamingServer:
    """Forks workers in which one declaration points at nothing."""

    def __init__(self, server, key, log):
        self.server, self.arguments = server, (key, str(log))

    def fork(self):
        worker = self.server.fork()
        worker.run(f"__import__({renames.__name__!r}, fromlist=['rename']).rename{self.arguments}")
        return worker


@pytest.mark.parametrize(("key", "case"), list(parameters()))
def test_a_renamed_name_costs_only_its_own_feature(
    new_notebook, bare_server, tensorflow_server, tmp_path, key, case
):
    log = tmp_path / "stderr"
    nb = new_notebook(bare_server, RenamingServer(tensorflow_server, key, log))
    notices = nb.isolated(IMPORTS + textwrap.dedent(case.make) + UNRELATED).notices
    trip = nb.isolated(SHOW.format(case.show), park=False)
    assert trip.stdout.startswith("[1, 2] False\n")
    notices += trip.notices
    said = "\n".join([*notices, log.read_text()])
    assert "_renamed is missing or has changed" in said
    if case in (ID_TABLES, OPTIMIZER_TABLES):
        assert any("value" in notice and "_renamed" in notice for notice in notices), notices
