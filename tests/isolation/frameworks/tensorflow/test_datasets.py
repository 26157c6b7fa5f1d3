import contextlib

import pytest

from tests.isolation.frameworks.tensorflow.cells import apart, assert_same, run
from tests.isolation.notebook import Failed, Server


def test_every_transformation_gives_the_same_elements(tf_nb):
    assert_same(
        tf_nb,
        """
        D, X = tf.data.Dataset, tf.data.experimental
        r = D.range(6)
        lengths = r.map(lambda x: tf.fill([x], x))
        options = tf.data.Options()
        options.deterministic = True
        total = X.Reducer(lambda k: np.int64(0), lambda s, x: s + x, lambda s: s)
        made = [
            D.from_tensor_slices(({"a": np.arange(4.0), "b": list("wxyz")}, np.eye(4))).batch(3),
            D.from_tensors((1, b"x")).repeat(2),
            X.from_list([(1, [2, 3]), (4, [5])]),
            D.from_tensor_slices(tf.ragged.constant([[1], [2, 3]])).map(lambda x: x * 2),
            D.from_tensor_slices(tf.sparse.eye(2)).map(tf.sparse.to_dense),
            D.from_tensor_slices([r, r.skip(4)]).interleave(lambda d: d, 2),
            D.zip((r, {"k": r.skip(1)})).enumerate().prefetch(2),
            r.filter(lambda x: x % 2 == 0).concatenate(r.take_while(lambda x: x < 2)),
            lengths.padded_batch(4, padding_values=np.int64(-1)).unbatch(),
            lengths.ragged_batch(2).map(lambda x: x + 1).map(lambda x: x.to_tensor()),
            lengths.bucket_by_sequence_length(lambda x: tf.shape(x)[0], [3], [2, 2]),
            r.window(3, shift=2).flat_map(lambda w: w.batch(3)),
            r.scan(tf.zeros([0], tf.int64), lambda s, x: (tf.concat([s, [x]], 0), s)),
            r.group_by_window(lambda x: x % 2, lambda k, d: d.batch(2), window_size=2),
            r.apply(X.group_by_reducer(lambda x: x % 2, total)),
            D.sample_from_datasets([r, r.map(lambda x: -x)], [0.4, 0.6]),
            D.choose_from_datasets([r, r.skip(3)], D.range(2).repeat(2)),
            r.map(lambda x: tf.random.uniform([]), num_parallel_calls=1).with_options(options),
            r.map(lambda x: x % 2).unique().shard(2, 1).ignore_errors(),
            r.flat_map(lambda x: r.take(x)).batch(4).rebatch(3),
            D.random().take(2),
            D.counter(5).take(2),
        ]
        ---
        for ds in made:
            print(ds, ds.cardinality().numpy(), ds.options().deterministic)
            show(ds)
        ---
        for ds in made[::4]:
            show(ds.skip(1))
        """,
    )


@pytest.mark.core
def test_a_shuffle_continues_its_orders(tf_nb):
    assert_same(
        tf_nb,
        """
        base = tf.data.Dataset.range(9).shuffle(9)
        batches = base.batch(3).prefetch(1)
        twice = tf.data.Dataset.range(9).shuffle(3, seed=1).shuffle(9, seed=2)
        draws = tf.data.Dataset.random(3, rerandomize_each_iteration=True).take(2)
        show(base)
        ---
        show(batches); show(base.repeat(3)); show(twice); show(draws)
        ---
        model = keras.Sequential([keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        model.fit(batches.map(lambda x: (tf.cast(x[:, None], "float32"),) * 2), epochs=2, verbose=0)
        del model
        ---
        show(base); show(twice); show(draws); print(tf.random.uniform([]))
        """,
    )


def test_unseeded_shuffles_are_fresh_unless_told_to_keep_their_order(tf_nb):
    _, *later = apart(
        tf_nb,
        """
        tf.random.set_seed(None)
        fresh = tf.data.Dataset.range(30).shuffle(30)
        fixed = tf.data.Dataset.range(30).shuffle(30, reshuffle_each_iteration=False)
        train, test = fixed.take(20), fixed.skip(20)
        ---
        show(fresh); show(fixed)
        ---
        show(fresh); show(train.concatenate(test))
        """,
    )
    (fresh, fixed), (fresh_again, fixed_again) = (cell.stdout.splitlines() for cell in later)
    assert fresh != fresh_again
    assert fixed == fixed_again


@pytest.mark.core
def test_functions_keep_what_they_froze_and_share_what_they_captured(tf_nb):
    assert_same(
        tf_nb,
        """
        config, data = {"scale": 2}, np.arange(3)
        offset = tf.Variable(10, dtype=tf.int64)
        table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.int64, -1)
        def step(x):
            print("tracing")
            return x * config["scale"] + offset, table.lookup(x)
        ds = tf.data.Dataset.from_tensor_slices(data).map(step)
        chain = tf.data.Dataset.range(2)
        for k in (1, 10):
            chain = chain.map(lambda x: x + k)
        config["scale"], data[:] = 100, 0
        ---
        offset.assign(20)
        table.insert(tf.constant([1], tf.int64), tf.constant([7], tf.int64))
        del step
        ---
        show(ds); show(chain)
        """,
    )


def test_python_code_in_a_pipeline_sees_live_globals_and_its_trace_the_old_ones(tf_nb):
    assert_same(
        tf_nb,
        """
        frozen, live = 2, 1
        def count(stop):
            yield from range(live, stop)
        def add(x):
            return x + live
        def step(x):
            print("tracing")
            return tf.numpy_function(add, [x], tf.int64) * frozen
        spec = tf.TensorSpec([], tf.int64)
        ds = tf.data.Dataset.from_generator(count, args=[5], output_signature=spec).map(step)
        ---
        frozen, live = 100, 3
        ---
        show(ds); print(frozen)
        ---
        show(ds.batch(2))
        """,
    )


def test_a_second_trace_that_freezes_other_values_is_named(tf_nb):
    made, used = apart(
        tf_nb,
        """
        config = {"scale": 2}
        def step(x):
            return tf.numpy_function(np.negative, [x], tf.int64) * config["scale"]
        ds = tf.data.Dataset.range(3).map(step)
        config["scale"] = 5
        ---
        show(ds)
        """,
    )
    assert not made.said
    assert "trace step again" in used.said


def test_a_full_cache_keeps_its_contents_and_an_empty_one_is_left_alone(tf_nb):
    assert_same(
        tf_nb,
        """
        def noise():
            print("generating")
            yield from np.random.rand(3)
        shuffled = tf.data.Dataset.range(9).shuffle(9)
        full, empty = shuffled.cache(), shuffled.batch(2).prefetch(1).cache()
        generated = tf.data.Dataset.from_generator(noise, tf.float64).cache()
        show(full)
        ---
        show(full); show(generated)
        ---
        show(empty); show(full); show(shuffled); show(generated)
        """,
    )


def test_a_cache_too_large_to_transfer_says_so(tf_nb):
    _, used = apart(
        tf_nb,
        """
        from tfalloc_magic.isolation.frameworks.tensorflow import datasets
        datasets.CACHE_LIMIT = 10
        ds = tf.data.Dataset.range(9).shuffle(9).cache()
        show(ds)
        del datasets
        ---
        print(sorted(map(int, ds)))
        """,
    )
    assert used.stdout == f"{list(range(9))}\n"
    assert "cache was too large" in used.said


@pytest.mark.core
def test_iterators_resume_at_their_position(tf_nb):
    assert_same(
        tf_nb,
        """
        ds = tf.data.Dataset.range(12).shuffle(5).map(lambda x: x * 2).batch(2)
        plain, numpy = iter(ds), ds.as_numpy_iterator()
        print(next(plain), next(numpy), next(numpy))
        ---
        print(plain.get_next())
        ---
        show(ds)
        ---
        print(list(plain), list(numpy)); show(ds)
        ---
        print(list(plain))
        """,
    )


def test_an_iterator_over_a_generator_skips_to_its_position_and_says_so(tf_nb):
    made, second, third = apart(
        tf_nb,
        """
        source = tf.data.Dataset.range(9)  # It is built when tf.data's own thread first uses it.
        it = tf.data.Dataset.from_generator(lambda: iter(source), tf.int64).as_numpy_iterator()
        next(it), next(it)
        ---
        print(next(it))
        ---
        print(next(it))
        """,
    )
    assert not made.said
    assert (second.stdout, third.stdout) == ("2\n", "3\n")
    assert "skipped 2 elements" in second.said


def test_datasets_made_from_files(tf_nb):
    assert_same(
        tf_nb,
        r"""
        import pathlib
        for index in range(6):
            path = pathlib.Path("files", "ab"[index % 2], f"{index}.png")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(tf.io.encode_png(np.full((2, 2, 3), index, "uint8")).numpy())
            path.with_suffix(".txt").write_text(f"x,y\n{index},1\n{index},2\n")
        with tf.io.TFRecordWriter("records") as writer:
            writer.write(b"one")
        del writer
        tf.data.Dataset.range(3).save("saved")
        names = [str(path.with_suffix(".txt"))]
        images = keras.utils.image_dataset_from_directory("files", image_size=(1, 1), batch_size=2)
        made = [
            images,
            keras.utils.text_dataset_from_directory("files", batch_size=4),
            keras.utils.timeseries_dataset_from_array(np.arange(6), None, 3, shuffle=True),
            tf.data.experimental.make_csv_dataset("files/*/*.txt", 4, num_epochs=1),
            tf.data.experimental.CsvDataset(names, [0, 0], header=True),
            tf.data.Dataset.list_files("files/*/*.txt").interleave(tf.data.TextLineDataset, 2),
            tf.data.TFRecordDataset(["records"], num_parallel_reads=2),
            tf.data.Dataset.load("saved"),
        ]
        names.clear()
        for ds in made:
            show(ds)
        ---
        print(images.class_names, len(images.file_paths), made[0] is images)
        for ds in made:
            show(ds)
        import shutil; shutil.rmtree("saved")
        """,
    )


@pytest.mark.core
def test_datasets_with_no_recorded_call_are_transferred_as_graphs(tf_nb):
    assert_same(
        tf_nb,
        """
        window = next(iter(tf.data.Dataset.range(9).window(3).skip(1)))
        returned = tf.function(lambda: tf.data.Dataset.range(3).map(lambda x: x + 5).cache())()
        ---
        show(tf.data.Dataset.range(2).map(lambda x: x - 1).cache())
        show(window); show(returned.batch(2))
        ---
        show(returned)
        """,
    )


def test_a_dataset_made_in_the_kernel_before_recording_says_what_it_lost(
    new_notebook, tensorflow_server
):
    with contextlib.closing(Server()) as unprepared:
        nb = new_notebook(unprepared, tensorflow_server)
        nb.run("""
            from tfalloc_magic.system import imports
            from tfalloc_magic.isolation.frameworks import lifecycle as hooks
            imports._wrappers.clear()
            import tensorflow as tf
            early = tf.data.Dataset.range(5).shuffle(5, seed=1).map(lambda x: x * 2)
            generated = tf.data.Dataset.from_generator(lambda: range(3), tf.int32)
            hooks.prepare_kernel()
            late = tf.data.Dataset.range(9).shuffle(9, seed=1)
            list(late)
        """)
        used = run(nb, "print(sorted(map(int, early)))", only=())
        assert used.stdout == "[0, 2, 4, 6, 8]\n"
        assert "shuffled order starts anew" in used.said
        there = run(nb, "print(list(map(int, late)))", only=()).stdout
        assert there == nb.run("print(list(map(int, late)))")
        with pytest.raises(Failed, match="not recorded"):
            run(nb, "list(generated)")
        nb.close()


def test_a_long_pipeline_is_first_used_inside_a_trace(tf_nb):
    assert_same(
        tf_nb,
        """
        ds = tf.data.Dataset.range(400)
        for _ in range(300):
            ds = ds.skip(1)
        ---
        print(tf.function(lambda: ds.reduce(np.int64(0), tf.add))())
        """,
    )


def test_recording_keeps_nothing_alive_and_stays_out_of_errors(tf_nb):
    result = tf_nb.isolated("""
        import gc, traceback, weakref, numpy as np, tensorflow as tf
        data = np.zeros(10)
        ds = tf.data.Dataset.from_tensor_slices(data).map(lambda x: x + 1).shuffle(2)
        references = weakref.ref(data), weakref.ref(ds)
        del data
        print(references[0]())
        del ds
        gc.collect()
        print(references[1]())
        try:
            tf.data.Dataset.range(3).map(lambda x: x + "text")
        except Exception:
            print("recording.py" in traceback.format_exc())
        del references
    """)
    assert result.stdout.split() == ["None", "None", "False"]


def test_a_kernel_that_has_tensorflow_and_its_workers_take_turns(new_notebook, tensorflow_server):
    nb = new_notebook(tensorflow_server, tensorflow_server)
    make = """
        import tensorflow as tf
        base = tf.data.Dataset.range(9).shuffle(9, seed=1)
        ds, draws = base.batch(9), tf.random.Generator.from_seed(1)
        it = iter(tf.data.Dataset.range(9))
        table = tf.lookup.experimental.MutableHashTable(tf.int32, tf.int32, 0)
        @tf.function
        def count():
            table.insert(0, table.lookup(tf.constant(0)) + 1)
    """
    step = "count(); print(*ds, next(it), draws.normal([]), table.lookup(tf.constant(0)))\n"
    nb.run(make)
    expected = nb.run(step * 4)
    nb.run(make)
    assert nb.run(step) + run(nb, step).stdout + nb.run(step) + run(nb, step).stdout == expected


@pytest.mark.core
def test_keras_layers_in_a_pipeline_share_their_state_with_it(tf_nb):
    assert_same(
        tf_nb,
        """
        words = keras.layers.TextVectorization(output_sequence_length=3)
        words.adapt(["b a a", "c"])
        dense = keras.layers.Dense(1)
        dense.build((None, 3))
        texts = tf.data.Dataset.from_tensor_slices(["a b", "c d"]).batch(2)
        ds = texts.map(words).map(lambda x: dense(tf.cast(x, "float32")))
        ---
        dense.kernel.assign(tf.ones((3, 1)))
        ---
        show(ds); print(words(["a"]))
        """,
    )
