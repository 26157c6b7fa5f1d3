"""Keras objects across workers. Each `quiet` cell has a new one."""

import textwrap

import pytest

from tests.isolation.notebook import Failed

DATA = """
keras.utils.set_random_seed(1)
x = np.random.rand(32, 4).astype('float32'); y = x.sum(1, keepdims=True)
def digest(model):
    import hashlib
    weights = [*model.get_weights(), *(v.numpy() for v in model.optimizer.variables)]
    return hashlib.sha1(b''.join(np.asarray(w).tobytes() for w in weights)).hexdigest()
"""
FIT = "history = model.fit(x, y, epochs=2, batch_size=8, verbose=0, shuffle=False)"

MODELS = {
    "sequential": """
        model = keras.Sequential([
            keras.Input((4,)), keras.layers.Dense(8), keras.layers.BatchNormalization(),
            keras.layers.Lambda(lambda t: t * 2), keras.layers.Dense(1)])
    """,
    "functional with a shared layer": """
        inputs = keras.Input((4,)); shared = keras.layers.Dense(4, kernel_regularizer='l2')
        joined = keras.layers.Concatenate()([shared(shared(inputs)), inputs])
        joined = keras.layers.BatchNormalization()(joined)  # It must be told that it is training.
        model = keras.Model(inputs, keras.layers.Dense(1)(joined))
    """,
    "subclassed without get_config": """
        class Scale(keras.layers.Layer):
            def __init__(self, factor):
                super().__init__(); self.factor = factor
            def build(self, shape): self.w = self.add_weight(name='w', shape=shape[-1:])
            def call(self, t):
                self.add_loss(tf.reduce_sum(self.w ** 2))
                return t * self.w * self.factor
        class Net(keras.Model):
            def __init__(self, depth):
                super().__init__()
                self.blocks = [Scale(i + 1) for i in range(depth)]
                self.heads = {'out': keras.layers.Dense(1)}
            def call(self, t):
                for block in self.blocks: t = block(t)
                return self.heads['out'](t)
        model = Net(2)
    """,
}


def same_as_in_one_process(tf_nb, *cells):
    """What the cells print with a worker each, checked against what they print in one."""
    cells = [textwrap.dedent(cell) for cell in cells]
    single = tf_nb.workers.fork()
    single.call("enter", tf_nb.folder)
    single.run("import numpy as np, tensorflow as tf; from tensorflow import keras")
    expected = [single.run(cell) for cell in cells]
    single.close()
    for cell, printed in zip(cells, expected, strict=True):
        assert tf_nb.quiet(cell) == printed
    return "".join(expected)


@pytest.mark.core
@pytest.mark.parametrize("kind", MODELS)
def test_training_continues_bit_for_bit(tf_nb, kind):
    compile_ = "model.compile(keras.optimizers.Adam(0.01), 'mse', metrics=['mae'])"
    again = f"{FIT}; print(digest(model), history.history)"
    assert "loss" in same_as_in_one_process(tf_nb, DATA, MODELS[kind], f"{compile_}; {FIT}", again)


def test_dropout_goes_on_with_its_random_stream(tf_nb):
    build = """
        if hasattr(keras.backend, 'experimental'):  # Keras 2, as its notice advises.
            keras.backend.experimental.enable_tf_random_generator(); keras.utils.set_random_seed(1)
        L = keras.layers; model = keras.Sequential([L.Dense(8), L.Dropout(.5), L.Dense(1)])
        rate = keras.optimizers.schedules.ExponentialDecay(.1, 2, .5)
        optimizer = keras.optimizers.AdamW(rate); model.compile(optimizer, 'mse')
    """
    last = f"{FIT}; print(digest(model), model.optimizer is optimizer)"
    assert "True" in same_as_in_one_process(tf_nb, DATA, build, FIT, last)


@pytest.mark.core
def test_a_custom_loop_with_a_lone_optimizer_and_metric(tf_nb):
    setup = """
        layer = keras.layers.Dense(1); extra = tf.Variable(1., name='extra')
        optimizer, mean = keras.optimizers.Adam(.1), keras.metrics.Mean()
        def step():
            with tf.GradientTape() as tape: loss = tf.reduce_mean((layer(x) * extra - y) ** 2)
            variables = [*layer.trainable_variables, extra]
            optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables))
            mean.update_state(loss); print(float(loss), float(mean.result()))
    """
    same_as_in_one_process(tf_nb, DATA, setup, "step()", "step()", "step()")


@pytest.mark.core
def test_shared_objects_stay_shared_across_names_and_cells(tf_nb):
    printed = same_as_in_one_process(
        tf_nb,
        "base = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3)])\n"
        "base.trainable = False",
        "i = keras.Input((4,), name='i'); model = keras.Model(i, keras.layers.Dense(1)(base(i)))",
        "base.trainable = True; kernel = base.layers[0].kernel",
        "kernel.assign(tf.ones((4, 3)))",
        "print(len(model.trainable_weights), model.layers[1] is base, model.weights[0][0, 0])",
        "part = keras.Model(model.input, model.layers[-1].input); print(part(np.ones((1, 4))))",
        "print(len(keras.Model.from_config(model.get_config()).layers)); model.summary()",
    )
    assert printed.startswith("4 True tf.Tensor(1.0,")


@pytest.mark.core
def test_a_model_can_be_saved_exported_and_checkpointed_after_parking(tf_nb):
    printed = same_as_in_one_process(
        tf_nb,
        DATA,
        MODELS["functional with a shared layer"],
        f"model.compile('adam', 'mse'); {FIT}; checkpoint = tf.train.Checkpoint(model=model)",
        "path = checkpoint.save('c'); before = model(x).numpy(); model.save('m.keras')",
        FIT,
        "checkpoint.restore(path).assert_existing_objects_matched()\n"
        "import contextlib, io\n"
        "with contextlib.redirect_stdout(io.StringIO()): model.export('exported')",
        """
        saved, exported = keras.models.load_model('m.keras'), tf.saved_model.load('exported')
        print(path, [np.allclose(f(x), before) for f in (model, saved, exported.serve)])
        del exported
        """,
    )
    assert printed.count("True") >= 3


def test_callbacks_keep_their_state_and_share_the_notebooks_lists(tf_nb):
    tf_nb.run("losses = []")
    tf_nb.quiet(DATA)
    tf_nb.quiet(MODELS["sequential"])
    tf_nb.quiet("""
        class Log(keras.callbacks.Callback):
            def __init__(self, into): super().__init__(); self.into = into
            def on_epoch_end(self, epoch, logs): self.into.append(logs['loss'])
        c = keras.callbacks
        callbacks = [Log(losses), c.EarlyStopping('loss', patience=9), c.CSVLogger('log.csv'),
                     c.TensorBoard('logs'),
                     c.ModelCheckpoint('m.weights.h5', save_weights_only=True)]
        model.compile('sgd', 'mse')
    """)
    for _ in range(2):
        tf_nb.quiet("history = model.fit(x, y, epochs=2, verbose=0, callbacks=callbacks)")
    assert tf_nb.eval("(len(losses), losses[2:] == history.history['loss'])") == (4, True)
    assert tf_nb.eval("(type(history.history) is dict, history.epoch)") == (True, [0, 1])


def test_an_interrupted_fit_returns_the_partly_trained_model(tf_nb):
    tf_nb.quiet(DATA + textwrap.dedent(MODELS["sequential"]) + "model.compile('adam', 'mse')")
    with pytest.raises(Failed, match="KeyboardInterrupt"):
        tf_nb.isolated("""
            def stop(epoch, logs): raise KeyboardInterrupt
            stopper = keras.callbacks.LambdaCallback(on_epoch_end=stop)
            model.fit(x, y, epochs=5, batch_size=8, verbose=0, callbacks=[stopper])
        """)
    assert tf_nb.quiet(f"{FIT}; print(int(model.optimizer.iterations.numpy()))") == "12\n"


def test_preprocessing_and_recurrent_layers(tf_nb):
    same_as_in_one_process(
        tf_nb,
        """
        keras.utils.set_random_seed(1); L = keras.layers
        words = L.TextVectorization(); words.adapt(['a b c', 'b c', 'c'])
        scale = L.Normalization(); scale.adapt(np.arange(6.).reshape(3, 2))
        embed, flip = L.Embedding(9, 3, mask_zero=True), L.RandomFlip(seed=1)
        rnn = L.Bidirectional(L.LSTM(2)); attention = L.MultiHeadAttention(1, 2)
        e = embed(words(['a c', 'b'])); rnn(attention(e, e))
        """,
        "print(words(['c a z']), words.get_vocabulary(), scale(np.ones((1, 2))))",
        "print(rnn(attention(e, e)), flip(np.arange(4.).reshape(1, 2, 2, 1)))",
    )


def test_an_image_iterator_goes_on_where_it_was(tf_nb):
    make = "keras.preprocessing.image.ImageDataGenerator()"
    start = f"images = {make}.flow(np.arange(6.).reshape(6, 1, 1, 1), batch_size=2, seed=1)"
    same_as_in_one_process(tf_nb, start, *["print(next(images), next(images))"] * 2)


def test_registered_classes_are_known_to_later_workers(tf_nb):
    tf_nb.quiet("""
        @keras.utils.register_keras_serializable('mine')
        class Twice(keras.layers.Layer):
            def call(self, t): return 2 * t
        keras.Sequential([keras.Input((1,)), Twice()]).save('m.keras')
    """)
    assert tf_nb.quiet("print(keras.models.load_model('m.keras')(np.ones((1, 1))).numpy())") == (
        "[[2.]]\n"
    )


def test_a_librarys_code_that_the_notebook_registers_is_known_to_later_workers(tf_nb):
    tf_nb.quiet("""
        leaky = keras.layers.Activation(lambda t: tf.maximum(t, t / 2))
        keras.utils.get_custom_objects().update({"my-abs": tf.abs, "leaky": leaky}); del leaky
    """)
    show = """
        find = keras.utils.get_registered_object
        print([float(find(n)(-tf.ones(()))) for n in ("my-abs", "leaky")])
    """
    assert tf_nb.quiet(show) == tf_nb.quiet(show) == "[1.0, -0.5]\n"
    assert tf_nb.quiet("print(keras.utils.get_registered_name(tf.abs))") == "abs\n"


def test_only_what_a_cell_reaches_is_loaded_and_only_changes_come_back(tf_nb):
    tf_nb.quiet("""
        def build(): return keras.Sequential([keras.Input((500,)), keras.layers.Dense(500)])
        old, model = [build() for _ in range(3)], build()
    """)
    assert tf_nb.isolated("print(1)").sent < 100_000
    trip = tf_nb.isolated("model(np.ones((1, 500)))")
    assert 1_000_000 < trip.sent < 1_200_000
    assert trip.returned < 100_000


def test_a_model_that_lives_in_the_kernel_is_trained_in_place(new_notebook, tensorflow_server):
    nb = new_notebook(tensorflow_server, tensorflow_server)
    nb.run("import numpy as np, tensorflow as tf; from tensorflow import keras" + DATA)
    nb.run(MODELS["subclassed without get_config"])
    nb.run("model.compile('adam', 'mse'); model(x); alias, block = model, model.blocks[0]")
    trained = nb.quiet(f"{FIT}; print(digest(model), block.w.numpy())")
    assert nb.run("print(digest(alias), block.w.numpy())") == trained
    assert nb.eval("(alias is model, history.model is model)") == (True, True)
    nb.run(FIT)
    assert nb.quiet("print(digest(model))") == nb.run("print(digest(model))")
    assert nb.eval("int(model.optimizer.iterations.numpy())") == 16


@pytest.mark.core
def test_callbacks_that_hold_a_file_or_a_bar_go_on_after_an_interrupt(tf_nb, tmp_path):
    fit = "model.fit(x, y, verbose=0, epochs=4, initial_epoch={}, callbacks=[log, bars, {}])"
    tf_nb.quiet(
        DATA
        + textwrap.dedent("""
        import tqdm.keras
        def interrupt(epoch, logs):
            if epoch == 2: raise KeyboardInterrupt
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
        model.compile('sgd', 'mse')
        log, bars = keras.callbacks.CSVLogger('log.csv', append=True), tqdm.keras.TqdmCallback()
    """)
    )
    with pytest.raises(Failed, match="KeyboardInterrupt"):
        stop = "keras.callbacks.LambdaCallback(on_epoch_begin=interrupt)"
        tf_nb.isolated(fit.format(0, stop), park=False)
    assert tf_nb.bring_back().notices == []
    assert tf_nb.quiet(f"{fit.format(2, '')}; print(bars.epoch_bar.n)") == "4\n"
    tf_nb.quiet(fit.format(3, ""))  # Now the file and the bars have been closed.
    rows = (tmp_path / "log.csv").read_text().splitlines()
    assert [row.split(",")[0] for row in rows] == ["epoch", "0", "1", "2", "3", "3"]
