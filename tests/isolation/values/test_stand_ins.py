"""Parked values, as the kernel sees them."""

import pytest

from tests.isolation.notebook import Failed

BUILD = """
from tensorflow.keras.layers import Dense
base = Dense(512, name='base')
model = keras.Sequential([keras.Input((511,)), base], name='net')
v = tf.Variable([1., 2.], name='v'); things = {'layers': [base], 'pair': (v, 1)}
"""


def test_a_parked_value_shows_what_it_is_and_explains_any_use(tf_nb):
    tf_nb.quiet(BUILD)
    assert tf_nb.eval("repr(model)") == "<parked Sequential 'net' with 262,144 parameters, 1 MiB>"
    assert tf_nb.eval("repr(things['pair'])").startswith("(<parked Variable 'v:0' (2,) float32, ")
    assert tf_nb.eval("(things['layers'][0] is base, bool(model))") == (True, True)
    uses = "model.fit; model(1); model.trainable = False; v + 1; 2 * v; v[0]; len(v); list(v); "
    uses += "float(v); bool(v); v == 1; f'{v:.1f}'; np.asarray(v); __import__('copy').copy(model)"
    for use in uses.split("; "):
        with pytest.raises(Failed, match=r"%%tf_isolated, or .* `(\w+) = \1\.unpark\(\)`"):
            tf_nb.run(use)


@pytest.mark.core
def test_inspectors_and_completion_load_nothing(tf_nb):
    tf_nb.quiet(BUILD)
    tf_nb.run("""
        import inspect, pydoc, sys
        from IPython.core.interactiveshell import InteractiveShell
        values = dict(model=model, v=v, tf=tf, keras=keras, Dense=Dense, things=things)
        main = sys.modules['__main__']
        shell = InteractiveShell.instance(user_ns=dict(values))
        sys.modules['__main__'] = main
        for name, value in values.items():
            assert not hasattr(value, 'shape') and not hasattr(value, 'size')
            inspect.getmembers(value), sys.getsizeof(value), str(value)
            shell.display_formatter.format(value), shell.object_inspect_mime(name, 1)
            shell.complete(name + '.')
        shell.run_line_magic('whos', '')
    """)
    assert {"unpark", "name", "trainable"} < set(tf_nb.eval("dir(model)"))


def test_parked_values_can_be_rearranged_in_the_kernel(tf_nb):
    tf_nb.quiet(BUILD)
    tf_nb.run("mine = {'m': [model]}; del model, things; layer = base; del base")
    assert tf_nb.quiet("print(mine['m'][0].layers[0] is layer)") == "True\n"


@pytest.mark.core
def test_unpark_builds_the_value_and_what_it_shares(new_notebook, tensorflow_server):
    nb = new_notebook(tensorflow_server, tensorflow_server)
    nb.run("import numpy as np, tensorflow as tf; from tensorflow import keras")
    nb.quiet(BUILD + "import types; model.notes = notes = types.SimpleNamespace(v=v)")
    total = nb.quiet("print(model(np.ones((1, 511))).numpy().sum())")
    nb.run("model = model.unpark()")
    assert nb.run("print(model(np.ones((1, 511))).numpy().sum())") == total
    assert nb.eval("model.layers[0] is base.unpark() is things['layers'][0].unpark()")
    assert nb.eval("(v.unpark() is notes.v, v.numpy().tolist(), base.units)") == (
        True,
        [1, 2],
        512,
    )
    nb.quiet("v.assign([3, 4])")
    assert nb.eval("model.notes.v.numpy().tolist()") == [3, 4]


def test_an_ordinary_cell_can_use_what_a_worker_imported(
    new_notebook, bare_server, tensorflow_server
):
    nb = new_notebook(bare_server, tensorflow_server)
    nb.quiet(
        "import tensorflow as tf; from tensorflow.keras.layers import Dense; v = tf.Variable(2)"
    )
    nb.run("class Mine(Dense): pass")
    assert nb.eval("(int(tf.size([1, 2])), Mine(3).units, int(v.unpark()))") == (2, 3, 2)
    assert nb.eval("(tf is __import__('tensorflow'), Dense is tf.keras.layers.Dense)") == (
        True,
        True,
    )


def test_deleting_a_parked_value_frees_it(tf_nb):
    tf_nb.quiet("model = keras.Sequential([keras.Input((1024,)), keras.layers.Dense(1024)])")
    mapped = "'memfd:tfalloc' in open('/proc/self/maps').read()"
    assert tf_nb.eval(mapped)
    tf_nb.run("del model; __import__('gc').collect()")
    assert not tf_nb.eval(mapped)
