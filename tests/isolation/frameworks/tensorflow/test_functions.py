import pytest

from tests.isolation.frameworks.tensorflow.cells import apart, assert_same


@pytest.mark.core
def test_traces_keep_what_they_froze_and_are_not_made_again(tf_nb):
    assert_same(
        tf_nb,
        """
        import collections
        Pair = collections.namedtuple("Pair", "a b")
        scale, traces = 2, []
        @tf.function
        def f(x, *more, flip=False, **named):
            "Doubles."
            print("tracing")
            traces.append(1)
            y = -x if flip else x
            if tf.reduce_sum(x) > 0:
                y = y * scale
            return {"y": y, "rest": Pair(more, named), "none": None}
        one, ragged = tf.constant([1.0]), tf.ragged.constant([[1], []])
        calls = lambda: [f(one), f(one, one, 3, flip=True, z=[one]), f(ragged)]
        print(calls())
        ---
        scale = 5
        print(calls(), len(traces), f.__name__, f.__doc__, f.experimental_get_tracing_count())
        ---
        print(calls(), f(tf.constant(1)), len(traces))
        print(f.pretty_printed_concrete_signatures())
        """,
    )


def test_options_gradients_and_captured_variables(tf_nb):
    assert_same(
        tf_nb,
        """
        w = tf.Variable([1.0, 2.0])
        @tf.function(input_signature=[tf.TensorSpec([None])], jit_compile=True)
        def fixed(x):
            return tf.reduce_sum(x) * w
        @tf.function(reduce_retracing=True)
        def loop(x, v):
            for _ in tf.range(2):
                x = tf.nn.relu(fixed(x) * v)
            return x
        @tf.custom_gradient
        def clipped(x):
            return x, lambda dy: dy * 0.5
        custom = tf.function(lambda x: clipped(x * w))
        def report():
            with tf.GradientTape() as tape:
                y = loop(tf.ones(2), w) + custom(tf.ones(2))
            print(y, tape.gradient(y, w), fixed.input_signature)
        report()
        ---
        w.assign_add([1.0, 1.0])
        ---
        report()
        ---
        report()
        """,
    )


@pytest.mark.core
def test_a_training_step_goes_on_with_the_model_that_it_traced(tf_nb):
    assert_same(
        tf_nb,
        """
        model = keras.Sequential([keras.layers.Dense(3, "relu"), keras.layers.Dense(1)])
        optimizer, x = keras.optimizers.Adam(0.1), tf.random.normal([4, 2])
        @tf.function
        def step(model, x):
            print("tracing")
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(model(x, training=True) ** 2)
            gradients = tape.gradient(loss, model.trainable_variables)
            optimizer.apply_gradients(zip(gradients, model.trainable_variables))
            return loss
        print(step(model, x))
        ---
        print(step(model, x), step(model, x))
        ---
        print(step(model, x), model(x), int(optimizer.iterations.numpy()))
        """,
    )


def test_a_module_saves_the_methods_traced_in_earlier_cells(tf_nb):
    assert_same(
        tf_nb,
        """
        class Scale(tf.Module):
            def __init__(self, value):
                self.weight = tf.Variable(value)
                self.twice = tf.function(self.double)
            def double(self, x):
                return 2 * self.weight * x
            @tf.function
            def __call__(self, x):
                print("tracing")
                return x * self.weight
        module, other = Scale(3), Scale(4)
        print(module(tf.constant([1, 2])), module.twice(tf.constant(1)))
        ---
        module.weight.assign(5)
        ---
        tf.saved_model.save(module, "module")
        loaded = tf.saved_model.load("module")
        print(loaded(tf.constant([1, 2])), loaded.twice(tf.constant(1)), other(tf.constant(1)))
        del loaded
        ---
        print(module(tf.constant([3, 4])), other(tf.constant(2)))
        """,
    )


def test_a_method_of_a_plain_class_that_makes_its_variable(tf_nb):
    assert_same(
        tf_nb,
        """
        class Count:
            count = None
            @tf.function
            def __call__(self):
                print("tracing")
                if self.count is None:
                    self.count = tf.Variable(0)
                return self.count.assign_add(1)
        count = Count()
        call = count.__call__
        print(count())
        ---
        print(count())
        ---
        print(call(), count.count.numpy())
        """,
    )


@pytest.mark.core
def test_concrete_functions(tf_nb):
    assert_same(
        tf_nb,
        """
        w = tf.Variable(2.0)
        def power(a, b):
            return w * a**b
        square = tf.function(power).get_concrete_function(tf.TensorSpec(None), b=2)
        ---
        w.assign(3.0)
        print(square(tf.constant(3.0)), square(a=tf.ones(2)), square.structured_input_signature)
        ---
        print(square(tf.constant(1.0)))
        """,
    )


def test_a_function_that_calls_python_is_traced_again_and_names_a_difference(tf_nb):
    _, same, _, different = apart(
        tf_nb,
        """
        scale = 2.0
        @tf.function
        def f(x):
            print("tracing")
            return tf.numpy_function(np.negative, [x], tf.float32) * scale
        f(tf.constant(1.0))
        ---
        print(float(f(tf.constant(1.0))))
        ---
        scale = 3.0
        ---
        f(tf.constant(1.0))
        """,
    )
    assert same.stdout == "-2.0\n"
    assert not same.said
    assert "f had to be traced again" in different.said


def test_seeded_random_ops_say_that_they_start_again(tf_nb):
    made, used = apart(
        tf_nb,
        """
        @tf.function
        def noise():
            return tf.random.uniform([])
        noise()
        ---
        noise()
        """,
    )
    assert not made.said
    assert "noise start their sequence again" in used.said


def test_iterators_and_datasets_as_arguments_and_captures(tf_nb):
    assert_same(
        tf_nb,
        """
        ds = tf.data.Dataset.range(9)
        captured, given = iter(ds), iter(ds.skip(3))
        @tf.function
        def step(iterator, dataset):
            print("tracing")
            return next(captured), next(iterator), dataset.reduce(np.int64(0), tf.add)
        print(step(given, ds))
        ---
        print(step(given, ds), next(captured))
        ---
        print(step(given, ds.take(2)))
        """,
    )
