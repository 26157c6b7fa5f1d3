"""What the user deletes is freed at once, and its last changes still reach the kernel's aliases."""

import pytest

from tests.support.kernels import wait_until

THINGS = """
    import gc, weakref
    class Thing: pass
    def make(cyclic=False):
        thing = Thing(); thing.log = []; thing.me = thing if cyclic else None
        return thing
"""


@pytest.mark.core
@pytest.mark.parametrize(
    ("value", "path", "deletion"),
    [
        ("make()", "x", "del x"),
        ("[{'a': (make(),)}]", "x[0]['a'][0]", "x = None"),
        ("[make()]", "x[0]", "x.clear()"),
        ("{make()}", "next(iter(x))", "y = [x]; del x; del y"),
        ("make(cyclic=True)", "x", "for _ in 'a':\n    del x; gc.collect(); assert seen() is None"),
    ],
)
def test_a_cell_frees_what_it_deletes_before_it_goes_on(bare_kernel, value, path, deletion):
    bare_kernel.ok(THINGS + f"    x = {value}; alias = [{path}]")
    cell = f"seen = weakref.ref({path}); seen().log.append(make())\n{deletion}\nprint(seen())"
    assert bare_kernel.isolated(f"{cell}; del seen").stdout == "None\n"
    assert bare_kernel.eval("[type(item) is Thing for item in alias[0].log]") == [True]


def test_what_something_else_still_holds_stays_itself(bare_kernel):
    bare_kernel.ok(THINGS + "    x = [make(), make()]; first, second = x")
    bare_kernel.isolated("kept = iter(x[:1])\ndel x\ngot = next(kept); got.log.append(1); del kept")
    assert bare_kernel.eval("(got is first, first.log, second.log)") == (True, [1], [])


def test_what_the_kernel_keeps_alive_stays_in_a_weak_container(bare_kernel):
    bare_kernel.ok(THINGS + "    x, y = make(), make(); known = weakref.WeakValueDictionary(a=x)")
    assert bare_kernel.isolated("len(known)\ndel y\nlen(known)").value == "1"


@pytest.mark.core
@pytest.mark.parametrize("first", ["", "del y\n"], ids=["at once", "after a deletion"])
def test_a_handle_that_pickles_its_weak_reference_reaches_the_kernels_object(bare_kernel, first):
    """The handle of a PyTorch hook is one."""
    bare_kernel.ok(THINGS + "    x, y = make(), make()")
    bare_kernel.ok("""
        class Handle:
            def __getstate__(self): return self.target()
            def __setstate__(self, target): self.target = weakref.ref(target)
        handle = Handle(); handle.target = weakref.ref(x)
    """)
    assert bare_kernel.isolated(f"{first}handle.target().log.append(1)", "gpu=none").stderr == ""
    assert bare_kernel.eval("(x.log, handle.target() is x)") == ([1], True)


def test_a_later_cell_of_the_same_worker_gets_a_deleted_object_through_its_alias(bare_kernel):
    bare_kernel.ok(THINGS + "    x = make(); alias = [x]")
    bare_kernel.isolated("x.log.append(1)\ndel x\nother = 1", "keep out=other")
    assert bare_kernel.isolated("alias[0].log.append(2); alias[0].log").value == "[1, 2]"
    assert bare_kernel.eval("alias[0].log") == [1, 2]


@pytest.mark.parametrize("deletion", ["del x", "x = None"])
def test_an_ordinary_cell_frees_what_a_kept_worker_shares(bare_kernel, tmp_path, deletion):
    bare_kernel.ok(f"""
        import os, pathlib
        class Noisy:
            def __del__(self): pathlib.Path({str(tmp_path)!r}, str(os.getpid())).touch()
        x = [Noisy()]
    """)
    worker = bare_kernel.isolated("len(x) * os.getpid()", "keep").value
    bare_kernel.ok(deletion)
    assert (tmp_path / str(bare_kernel.pid)).exists()
    wait_until((tmp_path / worker).exists)
    assert bare_kernel.isolated("print(globals().get('x'))").stdout == "None\n"


def test_the_kernel_frees_a_large_value_that_has_been_in_a_worker(nb):
    nb.run(THINGS + "    gc.disable(); rows = [make() for _ in range(2000)]")
    nb.quiet("rows[0].log.append(1)")
    nb.run("seen = weakref.ref(rows[0]); del rows; assert seen() is None")


def test_a_model_that_was_trained_and_deleted_is_freed_and_its_alias_has_the_training(kernel):
    fit = "model.fit(np.ones((4, 2)), np.ones((4, 1)), verbose=0)"
    kernel.isolated("""
        import gc, weakref, numpy as np
        from tensorflow import keras
        model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
        model.compile("adam", "mse"); alias = [model]
    """)
    cell = f"{fit}; seen = weakref.ref(model)\ndel model\ngc.collect(); print(seen()); del seen"
    assert kernel.isolated(cell).stdout == "None\n"
    again = f"model = alias[0]; {fit}; print(model.optimizer.iterations.numpy())"
    assert kernel.isolated(again).stdout == "2\n"


def test_a_deleted_model_makes_room_for_the_next(new_kernel, new_machine):
    kernel = new_kernel(env=new_machine().env)
    kernel.ok("%tfalloc mem=1536MB")
    make = "model = [tf.raw_ops.Empty(shape=[16 << 20], dtype='float32') for _ in range(10)]"
    kernel.isolated(f"import tensorflow as tf\n{make}")
    assert kernel.isolated(f"del model; {make}").stderr == ""
