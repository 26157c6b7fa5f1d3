"""TensorFlow's own objects across workers."""

import pytest

from tests.isolation.notebook import Failed


@pytest.mark.core
def test_tensors_are_arrays_in_the_kernel_and_tensors_in_the_next_worker(tf_nb):
    tf_nb.quiet("""
        t, loss = tf.range(6.), tf.constant(.5)
        pair = tf.ones(2, tf.bfloat16), [tf.constant('x')]
        rest = {'text': tf.constant(['a', 'bc']), 'pair': pair}
        empty, big = tf.zeros((0, 3), tf.int64), tf.ones((1024, 1024))
    """)
    tf_nb.run("import numpy as np; doubled = t * 2")
    assert tf_nb.eval("(isinstance(t, np.ndarray), type(t.numpy()) is np.ndarray)") == (True, True)
    assert tf_nb.eval("(float(t[1].numpy()), float(t.sum()), f'{loss:.2f}')") == (1.0, 15.0, "0.50")
    assert tf_nb.eval("(list(rest['text'].numpy()), rest['pair'][1][0].numpy())") == (
        [b"a", b"bc"],
        b"x",
    )
    trip = tf_nb.isolated("""
        for v in (doubled, loss, rest['text'], rest['pair'][0], rest['pair'][1][0], empty, big):
            print(tf.is_tensor(v), v.dtype.name, v.shape)
    """)
    assert trip.stdout.splitlines() == [
        "True float32 (6,)",
        "True float32 ()",
        "True string (2,)",
        "True bfloat16 (2,)",
        "True string ()",
        "True int64 (0, 3)",
        "True float32 (1024, 1024)",
    ]
    assert trip.returned < 100_000


@pytest.mark.core
def test_variables_keep_their_value_and_their_properties(tf_nb):
    tf_nb.quiet("""
        v = tf.Variable([1., 2.], name='v', constraint=lambda t: t * 2); same = [v]
        frozen, text = tf.Variable(3, trainable=False), tf.Variable('a')
        loose = tf.Variable([1], shape=tf.TensorShape(None))
    """)
    tf_nb.quiet("v.assign_add([1, 1]); text.assign('bc'); loose.assign([[1, 2]])")
    printed = tf_nb.quiet("""
        print(same[0].numpy(), v.name, v.trainable, v.constraint(1), frozen.trainable)
        print(text.numpy(), loose.numpy(), loose.shape)
        with tf.GradientTape() as tape: y = v * v
        print(tape.gradient(y, same)[0].numpy())
    """)
    assert printed == "[2. 3.] v:0 True 2 False\nb'bc' [[1 2]] <unknown>\n[4. 6.]\n"


def test_composite_tensors_and_small_values(tf_nb):
    values = """[
        tf.ragged.constant([[1, 2], [3]]), tf.sparse.from_dense([[0, 1]]), tf.float16,
        tf.TensorShape([None, 2]), tf.TensorSpec([1], tf.int8), tf.RaggedTensorSpec([None, None]),
        tf.IndexedSlices(tf.ones((1, 2)), tf.constant([3])), tf.nn.relu, tf.add, tf.data.AUTOTUNE,
        tf.VariableAggregation.MEAN, tf.train.Feature(int64_list={'value': [1]}), tf.Variable]"""
    expected = tf_nb.quiet(f"values = {values}; print([str(v).split(' at 0x')[0] for v in values])")
    assert tf_nb.quiet("print([str(v).split(' at 0x')[0] for v in values])") == expected
    assert tf_nb.quiet("print(values[2] is tf.float16, (values[0] * 2).to_list())") == (
        "True [[2, 4], [6]]\n"
    )


def test_extension_types_tensor_arrays_and_references(tf_nb):
    tf_nb.quiet("""
        class Pair(tf.experimental.ExtensionType):
            a: tf.Tensor
            name: str = 'x'
        pair, steps = Pair(1), tf.TensorArray(tf.int32, 2).write(0, 2)
        v = tf.Variable(1.); by_variable = {v.ref(): 3}
    """)
    source = "print(int(pair.a), int(steps.read(0)), by_variable[v.ref()], int(Pair(4).a))"
    assert tf_nb.quiet(source) == "1 2 3 4\n"


@pytest.mark.core
def test_a_module_with_tracked_containers_can_be_checkpointed_and_saved(tf_nb):
    tf_nb.quiet("""
        class Net(tf.Module):
            def __init__(self):
                super().__init__(name='net')
                self.ws = [tf.Variable(1.)]; self.named = {'b': tf.Variable(2.), 'me': [self.ws]}
                self.pair = (tf.Variable(3.), 4)
            @tf.function
            def __call__(self, x): return x * self.ws[0] + self.named['b'] + self.pair[0]
        net = Net(); net(tf.constant(1.))
        checkpoint = tf.train.Checkpoint(net=net, step=tf.Variable(0))
        manager = tf.train.CheckpointManager(checkpoint, 'saves', max_to_keep=2)
    """)
    tf_nb.quiet("net.ws.append(tf.Variable(5.)); manager.save(); net.ws[1].assign(0.)")
    tf_nb.quiet("status = checkpoint.restore(manager.latest_checkpoint).assert_consumed()")
    printed = tf_nb.quiet("""
        print(sorted(float(v) for v in net.variables), manager.save())
        tf.saved_model.save(net, 'saved')
        print(tf.saved_model.load('saved')(tf.constant(2.)).numpy())
    """)
    assert printed == "[1.0, 2.0, 3.0, 5.0] saves/ckpt-2\n7.0\n"


def test_autograph_finds_the_source_of_a_function_from_an_earlier_cell(tf_nb):
    tf_nb.run("def sign(x):\n    if x > 0:\n        return 1\n    return -1")
    assert tf_nb.quiet("print(int(tf.function(sign)(tf.constant(-2))))") == "-1\n"


def test_an_ordinary_instance_keeps_the_traces_of_its_methods(tf_nb):
    tf_nb.quiet("""
        class Count:
            total, calls = None, 0
            @tf.function
            def __call__(self):
                print('tracing')
                if self.total is None: self.total = tf.Variable(0)
                return self.total.assign_add(1)
        count = Count(); count()
    """)
    tf_nb.run("count.calls += 1")
    assert [tf_nb.quiet("print(int(count()))") for _ in range(2)] == ["2\n", "3\n"]


def test_what_cannot_travel_says_why_and_spent_objects_say_nothing(tf_nb):
    trip = tf_nb.isolated("""
        v = tf.Variable(1.)
        with tf.GradientTape() as spent: y = v * v
        spent.gradient(y, v)
        with tf.GradientTape() as tape: y = v * v
        with tf.io.TFRecordWriter('a.tfrecord') as records, tf.compat.v1.Session() as session: pass
        closed = tf.summary.create_file_writer('logs'); closed.close()
        holder = tf.Module(); holder.v = v; tf.saved_model.save(holder, 'saved')
        holder.graph = tf.Graph()
        loaded = tf.saved_model.load('saved')
    """)
    assert sorted(notice.split(" did not come back")[0] for notice in trip.notices) == [
        "A Graph in holder",
        "loaded (AutoTrackable)",
        "tape (GradientTape)",
    ]
    assert tf_nb.quiet("print(float(holder.v))") == "1.0\n"
    with pytest.raises(Failed, match=r"GradientTape stayed in another process.*keep"):
        tf_nb.isolated("tape.gradient(y, v)")


@pytest.mark.core
def test_a_summary_writer_goes_on_in_its_folder_and_stays_the_default(tf_nb):
    tf_nb.quiet("""
        import glob, os
        named, default = (tf.summary.create_file_writer(name) for name in ('named', 'default'))
        default.set_as_default(step=7)
        @tf.function
        def log(step):
            with named.as_default(): tf.summary.scalar('loss', 1., step=step)
        log(tf.constant(1, tf.int64))
        os.mkdir('elsewhere'); os.chdir('elsewhere')
    """)
    tf_nb.quiet("log(tf.constant(2, tf.int64)); named.flush()")
    tf_nb.quiet("tf.summary.scalar('rate', 1.); tf.summary.flush()")
    assert tf_nb.quiet("""
        for name in ('named', 'default'):
            files = glob.glob(f'../{name}/*')
            events = (e for f in files for e in tf.compat.v1.train.summary_iterator(f))
            print(len(files), max(event.step for event in events), named is not None)
    """) == ("2 2 True\n2 7 True\n")


def test_a_kept_worker_keeps_a_tape_and_the_variables_that_it_watches(tf_nb):
    tf_nb.quiet("v = tf.Variable(3.)\nwith tf.GradientTape() as tape: y = v * v", keep=True)
    assert tf_nb.quiet("v.assign_sub(tape.gradient(y, v))", keep=True) == ""
    assert tf_nb.bring_back().notices == []
    assert tf_nb.quiet("print(float(v))") == "-3.0\n"


def test_with_everything_parked_values_load_only_when_a_cell_reaches_them(tf_nb):
    tf_nb.quiet(
        "big, inside = tf.Variable(tf.ones(10**6)), [tf.Variable(2.)]\nf = lambda: inside[0]"
    )
    assert tf_nb.isolated("pass", send="namespace", park=False).sent < 1_000_000
    assert tf_nb.quiet("print(float(f())); big = 1", send="unchanged", park=False) == "2.0\n"
    assert tf_nb.quiet("print(big)", send="unchanged", park=False) == "1\n"
    assert tf_nb.bring_back().notices == []
    assert tf_nb.eval("(big, repr(inside)[:17])") == (1, "[<parked Variable")


def test_a_mirrored_model_trains_on_in_the_next_worker(tf_nb):
    tf_nb.quiet("strategy = tf.distribute.MirroredStrategy()")
    tf_nb.quiet("""
        with strategy.scope():
            model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
            model.compile('adam', 'mse')
        def fit(): model.fit(np.ones((4, 1)), np.ones((4, 1)), verbose=0)
        fit()
    """)
    source = "fit(); steps = model.optimizer.iterations.numpy()\n"
    source += "print(steps, model.distribute_strategy is strategy)"
    assert tf_nb.quiet(source) == "2 True\n"


def test_a_kernel_that_has_imported_tensorflow_does_not_start_it(new_notebook, tensorflow_server):
    nb = new_notebook(tensorflow_server, tensorflow_server)
    nb.run("import tensorflow as tf; from tensorflow import keras")
    nb.quiet("""
        class Mine(keras.layers.Dense): pass
        layer = Mine(1); t = layer(tf.ones((1, 1))); kind, shape = t.dtype, t.shape
        v, ragged = tf.Variable(1), tf.ragged.constant([[1]])
    """)
    assert nb.eval("(kind is tf.float32, shape.as_list(), Mine.__name__)") == (True, [1, 1], "Mine")
    nb.run("from tensorflow.python.eager import context")
    assert nb.eval("getattr(context.context_safe(), '_context_handle', None)") is None
    assert nb.eval("isinstance(layer.unpark(), Mine)")


def test_each_replica_of_a_strategy_keeps_its_own_numbers(tf_nb):
    tf_nb.quiet("""
        cpu = tf.config.list_physical_devices('CPU')[0]
        halves = [tf.config.LogicalDeviceConfiguration()] * 2
        tf.config.set_logical_device_configuration(cpu, halves)
        strategy = tf.distribute.MirroredStrategy(['CPU:0', 'CPU:1'])
        with strategy.scope():
            g, twin = (tf.random.Generator.from_seed(1) for _ in 'ab')
            total = tf.Variable(0, synchronization=tf.VariableSynchronization.ON_READ,
                                aggregation=tf.VariableAggregation.SUM)
        def each(step): return [x.numpy().item() for x in strategy.run(step).values]
        replica = lambda: tf.distribute.get_replica_context().replica_id_in_sync_group
        each(lambda: total.assign_add(replica() + 1))
        expected = [each(lambda: twin.normal([])) for _ in 'ab']
    """)
    drawn = [tf_nb.quiet("print(each(lambda: g.normal([])))") for _ in "ab"]
    assert drawn == [f"{numbers}\n" for numbers in tf_nb.eval("expected")]
    assert tf_nb.quiet("print(total.numpy(), each(total.read_value))") == "3 [1, 2]\n"
