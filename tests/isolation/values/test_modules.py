"""Imports carry over, and never load TensorFlow in the kernel by accident."""

import os

import pytest

from tests.isolation.notebook import Failed


def test_imports_and_submodules_carry_over_in_both_directions(nb):
    nb.run("import xml.etree.ElementTree, json as j")
    nb.quiet("import email.mime.text, PIL.Image; from fractions import Fraction as F")
    use = "print(xml.etree.ElementTree.XML('<a/>').tag, j.dumps(1), F(2, 4), "
    use += "PIL.Image.new('L', (1, 1)).size, email.mime.text.__name__)"
    assert nb.quiet(use) == nb.run(use) == "a 1 1/2 (1, 1) email.mime.text\n"
    assert nb.eval("PIL is __import__('PIL')")


def test_a_class_whose_module_its_library_has_yet_to_import_is_not_copied(nb):
    nb.quiet("""
        import sys, numpy as np
        sys.modules.pop("numpy.rec", None)
        people = np.ones(2, [("age", int)]).view(np.recarray)
    """)
    show = "print(type(people) is np.recarray, people.age, people['age'])"
    assert nb.quiet(show) == nb.run(show) == "True [1 1] [1 1]\n"


def test_functions_of_a_global_random_stream_stay_on_it(nb):
    nb.run("import random, numpy as np; from random import randint; from numpy.random import rand")
    source = "random.seed(1); np.random.seed(1); print(randint(0, 10**9), rand())"
    assert nb.quiet(source) == nb.run(source)


@pytest.mark.core
def test_tensorflows_names_carry_over_without_loading_it(tf_nb, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/plain.py").write_text("SIZE = 2")
    (tmp_path / "mine/__init__.py").write_text(
        "import mine.plain\ntry:\n    import tensorflow as tf\nexcept Exception:\n    tf = None\n"
        "def two(): return int(tf.constant(plain.SIZE))\nclass Thing: pass"
    )
    tf_nb.quiet("""
        import mine, tensorflow.keras.backend as K, tensorflow.keras.layers
        from mine import two, Thing
        from tensorflow.keras import layers
        from tensorflow.keras.layers import Dense
        config = {'layer': Dense, 'activation': tf.nn.relu, 'units': 3, 'thing': Thing()}
        def build(kind=tf.float32) -> keras.Model: return Dense(config['units'], dtype=kind)
    """)
    assert tf_nb.eval("config['units']") == 3
    printed = tf_nb.quiet("""
        print(two(), mine.two(), K.floatx(), build().units, type(config['thing']) is Thing)
        print(config['layer'] is layers.Dense is tensorflow.keras.layers.Dense)
    """)
    assert printed == "2 2 float32 3 True\nTrue\n"


def test_the_users_modules_are_current_in_each_worker(nb, tmp_path):
    def write(version):
        (path := tmp_path / "helper.py").write_text(f"RATE = {version}\ndef f(): return {version}")
        os.utime(path, (version, version))

    write(1)
    nb.run("import helper, importlib; helper.RATE = 5")
    assert nb.quiet("import helper; print(helper.RATE, helper.f()); helper.RATE += 1") == "5 1\n"
    assert nb.eval("helper.RATE") == 6
    for version in (2, 3):  # The second reload finds a kept worker.
        write(version)
        nb.run("importlib.reload(helper)")
        assert nb.quiet("print(helper.RATE, helper.f())", keep=True) == f"{version} {version}\n"


def test_a_function_from_the_users_module_sees_that_modules_variables(nb, tmp_path):
    (tmp_path / "config.py").write_text("PARAMS = {'rate': 1}\ndef rate(): return PARAMS['rate']")
    nb.run("from config import PARAMS, rate; PARAMS['rate'] = 2")
    assert nb.quiet("print(rate())") == "2\n"
    assert nb.quiet("PARAMS['rate'] = 3; print(rate())") == "3\n"
    assert nb.eval("rate()") == 3


def test_a_module_that_only_workers_imported_follows_its_file(nb, tmp_path):
    (tmp_path / "helper.py").write_text("RATE = 1")
    nb.quiet("import helper; helper.RATE = 2")
    assert nb.quiet("print(helper.RATE)") == "2\n"
    (tmp_path / "helper.py").write_text("RATE = 30")
    assert nb.quiet("print(helper.RATE)") == "30\n"


def test_a_module_that_the_worker_lacks_is_named_with_its_remedy(nb, tmp_path):
    (tmp_path / "gone.py").write_text("class Thing: pass")
    nb.run("import gone; thing = gone.Thing(); x = 1")
    (tmp_path / "gone.py").unlink()
    trip = nb.isolated("y = x; same = thing")
    assert trip.notices[0].startswith("thing did not arrive: it needs gone, which is missing")
    assert nb.eval("(y, same is thing, type(thing).__name__)") == (1, True, "Thing")
    with pytest.raises(Failed, match="pip install gone"):
        nb.isolated("gone.Thing")
