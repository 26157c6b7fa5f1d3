"""What TensorFlow and Keras keep outside any variable: registrations, and what a trace froze."""

from importlib.metadata import version

import pytest

from tests.isolation.frameworks.tensorflow.cells import apart, assert_same
from tests.isolation.notebook import Failed

pytestmark = pytest.mark.core


def test_dispatch_that_the_notebook_has_registered(tf_nb):
    assert_same(
        tf_nb,
        """
        class Masked(tf.experimental.ExtensionType):
            values: tf.Tensor
        @tf.experimental.dispatch_for_api(tf.stack)
        def stack(values: list[Masked], axis=0):
            return "stacked"
        @tf.experimental.dispatch_for_unary_elementwise_apis(Masked)
        def unary(function, x):
            return Masked(function(x.values))
        ---
        print(tf.stack([Masked([1])]), tf.abs(Masked([-1])).values)
        tf.experimental.unregister_dispatch_for(stack)
        ---
        try:
            tf.stack([Masked([1])])
        except ValueError:
            print("unregistered", tf.abs(Masked([-2])).values)
        """.replace("list[Masked]", "__import__('typing').List[Masked]"),
    )


def test_an_extension_type_of_an_earlier_cell_can_be_saved(tf_nb):
    assert_same(
        tf_nb,
        """
        class Pair(tf.experimental.ExtensionType):
            __name__ = "notebook.Pair"
            a: tf.Tensor
            class Spec:
                rank = property(lambda self: self.a.shape.rank)
        spec = Pair.Spec(tf.TensorSpec([]))
        ---
        print(spec.rank, type(spec) is Pair.Spec)
        ---
        module = tf.Module()
        module.first = tf.function(lambda pair: pair.a, input_signature=[spec])
        tf.get_logger().setLevel("ERROR"); tf.saved_model.save(module, "saved")
        print(tf.saved_model.load("saved").first(Pair(2.0)), Pair.__name__)
        """,
    )


def test_a_model_that_is_traced_again_with_other_values_is_named(tf_nb, tmp_path):
    (tmp_path / "config.py").write_text("POWER = 2")
    trips = apart(
        tf_nb,
        """
        import config
        scale, x = 1.0, np.ones((2, 1), "f")
        def loss(y, predicted): return scale * tf.reduce_mean((y - predicted) ** config.POWER)
        if hasattr(keras.backend, "experimental"):  # Keras 2, as its notice on dropout advises.
            keras.backend.experimental.enable_tf_random_generator()
        drop = keras.layers.Dropout(0.1, name="drop")
        D = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1), drop], name="D")
        D.compile("sgd", loss); D.train_on_batch(x, x)
        ---
        D.train_on_batch(x, x); D.layers[0].trainable = False; scale = 100.0
        drop.rate, config.POWER = 0.5, 4
        ---
        D.train_on_batch(x, x); scale = 5.0
        ---
        D.compile("sgd", loss); D.train_on_batch(x, x)
        """,
    )
    assert [bool(trip.said) for trip in trips] == [False, False, True, False]
    assert "model 'D'" in trips[2].said and "scale" in trips[2].said
    assert "rate of drop" in trips[2].said and "POWER of config" in trips[2].said
    # Keras 2 itself goes back to how `trainable` was at `compile`.
    assert ("`trainable`" in trips[2].said) != version("keras").startswith("2.")


def test_a_tensor_in_the_kernel_is_immutable(tf_nb):
    tf_nb.quiet("losses = [tf.constant(1.), tf.constant(2.)]; t = tf.ones((2, 3))")
    tf_nb.run("total = losses[0]; total += losses[1]; alias = t; t *= 2")
    assert tf_nb.eval("[float(x) for x in (losses[0], total, alias[0, 0])]") == [1, 3, 1]
    assert tf_nb.eval("(t.shape.as_list(), t.shape.rank, t.shape)") == ([2, 3], 2, (2, 3))
    with pytest.raises(Failed, match="read-only"):
        tf_nb.run("alias[0, 0] = 5")
    assert tf_nb.quiet("print(tf.is_tensor(total), int(tf.reduce_sum(t)))") == "True 12\n"
