import pytest

from tests.isolation.frameworks.tensorflow.cells import apart, assert_same, run

pytestmark = pytest.mark.core


def test_seeds_and_names_go_on(tf_nb):
    draw = """
        print(tf.random.uniform([]), keras.layers.Dense(1)(tf.ones((1, 1))))
        print(keras.layers.Dense(1).name, keras.Input((1,)).name)
        print(keras.random.normal([]) if hasattr(keras, "random") else 0, np.random.rand())
    """.strip()
    cells = [draw, draw, "keras.backend.clear_session()", draw, "tf.random.set_seed(7)", draw]
    assert_same(tf_nb, "\n---\n".join(cell.replace("\n        ", "\n") for cell in cells))


def test_options_go_on_and_can_be_undone(tf_nb):
    assert_same(
        tf_nb,
        """
        cpu, logical = tf.config.list_physical_devices()[0], tf.config.LogicalDeviceConfiguration()
        tf.config.set_logical_device_configuration(cpu, [logical] * 2)
        keras.mixed_precision.set_global_policy("float64")
        keras.backend.set_floatx("float64")
        tf.config.run_functions_eagerly(True)
        tf.config.experimental.enable_op_determinism()
        tf.config.experimental.enable_tensor_float_32_execution(False)
        tf.get_logger().setLevel("ERROR")
        tf.experimental.numpy.experimental_enable_numpy_behavior()
        def report():
            print(keras.layers.Dense(1).compute_dtype, keras.backend.floatx(), tf.ones((1, 2)).T)
            print(tf.config.functions_run_eagerly(), tf.get_logger().level)
            print(tf.config.list_logical_devices())
            print(tf.config.experimental.tensor_float_32_execution_enabled())
        ---
        report()
        keras.mixed_precision.set_global_policy("float32")
        keras.backend.set_floatx("float32")
        tf.config.run_functions_eagerly(False)
        ---
        report()
        """,
    )


def test_restoring_neither_lists_devices_nor_starts_the_context(tf_nb):
    apart(
        tf_nb,
        """
        keras.mixed_precision.set_global_policy("mixed_float16")
        tf.random.get_global_generator().normal([])
        tf.config.set_soft_device_placement(False)
        keras.Input((1,))
        hasattr(keras, "random") and keras.random.normal([])
        """,
    )
    look = """
        context = __import__("sys").modules["tensorflow.python.eager.context"].context()
        print(context._physical_devices, context._context_handle)
        del context
    """
    assert run(tf_nb, look).stdout == "None None\n"


def test_an_op_seed_used_in_an_earlier_worker_is_named(tf_nb):
    first, again, reset = apart(
        tf_nb,
        """
        tf.random.uniform([], seed=3); tf.random.uniform([], seed=3)
        ---
        tf.random.uniform([], seed=4); tf.random.uniform([], seed=3)
        ---
        tf.random.set_seed(7); tf.random.uniform([], seed=3)
        """,
    )
    assert not first.said and not reset.said
    assert "seed=3" in again.said and "seed=4" not in again.said
