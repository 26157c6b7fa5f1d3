"""Trimming and resizing real TensorFlow, on the simulated driver's pools."""

import re
import sys
import textwrap

import pytest

from tests.gpusim.driver import Driver, holder
from tests.support.kernels import wait_until

CONTEXT, HEADROOM = 500, 768
CHUNK = 32
"""A pool grows by this much. TensorFlow keeps a KiB of scratch in its first, for good."""
# Only a kernel or a kept worker is elastic, and it is loading the extension that applies defaults.
AS_IN_A_KERNEL = """
import ctypes
from tfalloc_magic import TfallocError
from tfalloc_magic.gpus import registry
from tfalloc_magic.shares import upkeep
apply_defaults()
sys.modules["__main__"].kept = kept

def reserved():
    return [r.size >> 20 for r in registry.read(registry.Reservation)]

def refusal(line):
    try:
        tfalloc(line)
    except TfallocError as error:
        return str(error)
"""
TAKE = """
import numpy as np, tensorflow as tf
def take(mib):
    return tf.raw_ops.Empty(shape=[mib, 1 << 20], dtype=tf.uint8, init=False)
"""


@pytest.fixture
def run(forker, new_machine):
    def run(source, machine=None):
        machine = machine or new_machine("16384")
        return forker.run(AS_IN_A_KERNEL + textwrap.dedent(source), machine.env)

    return run


@pytest.mark.core
def test_a_graph_is_not_rewritten_to_fit_the_first_share(run, new_machine):
    source = """
        from tensorflow.python.eager import context
        tfalloc("mem=1GB")
        @tf.function
        def step():
            x = start = tf.raw_ops.Empty(shape=[8 << 20], dtype=tf.float32) + 1
            with tf.GradientTape() as tape:
                tape.watch(start)
                for _ in range(12):
                    x = tf.tanh(x) * tf.sin(x) * tf.cos(x)
            return tape.gradient(x, start)
        tf.Variable(0.0)
        tfalloc("mem=8GB")
        context.enable_run_metadata()
        step()
        (graphs,) = context.export_run_metadata().function_graphs
        tell(any("GpuToHost" in node.op for node in graphs.post_optimization_graph.node))
    """
    assert run(source, new_machine("16384", GPUSIM_KERNELS="noop")).told == [False]


@pytest.mark.core
def test_a_share_goes_up_and_down_and_holds_each_time(run):
    output = run("""
        tfalloc("mem=2GB")
        weights = tf.Variable([1.5, 2.5])
        for size in (2, 8, 3, 1):
            tell(tfalloc(f"mem={size}GB"))
            tell([fill(step=32)["0"], reserved()])
            kept.clear()
        upkeep.trim_now()
        tell([footprint()["0"], weights.numpy().tolist()])
    """)
    *sizes, end = output.told
    for size, line, (held, reserved) in zip((2, 8, 3, 1), sizes[::2], sizes[1::2], strict=True):
        assert line.startswith(f"GPU 0 (Simulated GPU): {size} GiB of 16 GiB")
        assert (held, reserved) == (CONTEXT + 1024 * size - HEADROOM, [1024 * size])
    assert end == [CONTEXT + CHUNK, [1.5, 2.5]]
    assert "allocator" not in output.stderr and "InUse" not in output.stderr


@pytest.mark.core
def test_what_is_freed_in_an_earlier_pool_can_be_used_in_the_same_cell(run):
    output = run("""
        tfalloc("mem=2GB"); take(1024)
        tfalloc("mem=4GB")
        tell(fill()["0"])
        kept.clear(); take(3200)
        tell(footprint()["0"])
    """)
    assert [CONTEXT + 3200 <= held <= CONTEXT + 4096 - HEADROOM for held in output.told] == [
        True
    ] * 2


def test_a_share_below_what_is_live_or_beyond_what_is_free_changes_nothing(run, new_machine):
    machine = new_machine("16384")
    with holder(machine, 7692) as other:
        output = run(
            """
            tfalloc("mem=6GB"); take(3000)
            refusals = [refusal("mem=2GB"), refusal("mem=9GB")]
            tell([*refusals, reserved(), this_process.in_force().words()])
            tell([tfalloc("mem=8GB"), fill()["0"]])
            """,
            machine,
        )
    (below, beyond, reserved, words), (line, held) = output.told
    assert "kept (2.9 GiB)" in below and "mem=4GB" in below
    assert "mem=8192MiB" in beyond and f"pid {other.pid}" in beyond
    assert (reserved, words) == ([6144], "mem=6GiB")
    assert "8 GiB of 16 GiB" in line and 8192 - HEADROOM - 96 < held - CONTEXT <= 8192 - HEADROOM


def test_asking_again_for_all_that_is_free_takes_what_has_become_free(run):
    output = run("""
        uuid = this_process.hold.plan_alone(parse("gpu=0"), on_same_gpus=False).grants[0].uuid
        other = registry.Posting(registry.Reservation(1, uuid, 12 << 30, "granted"))
        tfalloc("frac=1"); take(1); tell(this_process.plan.share >> 20)
        other.withdraw()
        tfalloc("frac=1"); tell([reserved(), fill(step=512)["0"] > 15000])
    """)
    assert output.told == [4096, [[16384], True]]


@pytest.mark.parametrize("drop", ["reset()", "tfalloc('mem=off')"])
def test_a_notebook_that_only_suspends_can_take_a_share_and_drop_it(run, drop):
    output = run(f"""
        tfalloc("suspend=2m"); take(100)
        tfalloc("mem=2GB"); tell([fill(step=32)["0"] <= 2048, reserved()])
        {drop}; tell([fill()["0"] > 16000, reserved()])
    """)
    assert output.told == [[True, [2048]], [True, []]]


def test_a_setting_that_is_only_for_workers_neither_drops_the_cap_nor_fixes_it(run):
    output = run("""
        tfalloc("mem=2GB"); take(100)
        tfalloc("on=slurm mem=40GB"); tell([fill()["0"] <= 2048, reserved()])
        tfalloc("on=local growth=off mem=5GB"); tfalloc("wait=1m"); tell(reserved())
        tfalloc("mem=3GB"); tell([2048 < fill()["0"] <= 3072, reserved()])
        kept.clear(); upkeep.trim_now(); tell(footprint()["0"])
    """)
    assert output.told == [[True, [2048]], [2048], [True, [3072]], CONTEXT + CHUNK]


def test_resizing_and_trimming_under_a_running_thread(run):
    output = run("""
        import threading, numpy as np
        tfalloc("mem=4GB"); take(1)
        stop, wrong, rounds = threading.Event(), [], []
        def work():
            while not stop.is_set():
                values = np.full(1 << 16, len(rounds), "float32")
                wrong.extend([] if (tf.identity(values).numpy() == values).all() else [1])
                rounds.append(1)
        thread = threading.Thread(target=work); thread.start()
        for count in range(40):
            tfalloc(f"mem={2 + count % 5}GB"); upkeep.this_process.budget.trim(collect=False)
        tell(thread.is_alive()); stop.set(); thread.join()
        tell([wrong, len(rounds) > 0, fill()["0"] <= 6144])
    """)
    assert output.told == [True, [[], True, True]]


SPLIT = """
tf.config.set_logical_device_configuration(tf.config.list_physical_devices("GPU")[0],
    [tf.config.LogicalDeviceConfiguration(memory_limit=512)] * 2)
"""
RENAMED = "from tfalloc_magic.shares.memory.tensorflow import native; native.{} += 'x'"
FIXED = {
    "old driver": ("gpu=0", "", "cannot limit a memory pool"),
    "no pools": ("gpu=0", "", "cuMemPoolCreate failed"),
    "two GPUs": ("gpu=0,1", "", "several GPUs"),
    "logical devices": ("gpu=0", SPLIT, "logical devices"),
    "no stub": ("gpu=0", RENAMED.format("_DEFAULT_POOL"), "is missing or has changed"),
    "no allocator": ("gpu=0", RENAMED.format("_GET_ALLOCATOR"), "share is fixed"),
    "growth=off": ("gpu=0 growth=off", "", None),
    "own allocator": ("gpu=0", "os.environ['TF_GPU_ALLOCATOR'] = 'bfc'", None),
}


@pytest.mark.parametrize("name", FIXED)
def test_where_a_pool_will_not_do_the_cap_holds_and_is_fixed(run, new_machine, name):
    (words, source, reason), machine = FIXED[name], new_machine()
    if name == "old driver":
        Driver(machine).version(525)
    elif name == "no pools":
        Driver(machine).fail("cuMemPoolCreate", 801)
    output = run(
        f"tfalloc('mem=2GB {words}')\n{source}\ntake(500)\n"
        "tell([tfalloc('mem=4GB'), reserved()[0], footprint()['0'] <= 2048])",
        machine,
    )
    ((line, reserved, is_within),) = output.told
    assert "mem=4GiB applies to isolated cells only" in line and (reserved, is_within) == (
        2048,
        True,
    )
    assert [reason in notice for notice in output.notices] == [True] * bool(reason)


@pytest.mark.core
@pytest.mark.parametrize("weights", [1, 100], ids=["second reference", "copy on the host"])
def test_a_step_that_runs_out_of_memory_changes_no_variable(run, weights):
    output = run(f"""
        import numpy as np
        tfalloc("mem=2GB")
        new = tf.constant(np.full({weights} << 18, 2, "float32"))
        v = tf.Variable(np.ones({weights} << 18, "float32"))
        @tf.function
        def step(shape):
            with tf.control_dependencies([v.assign(new)]):
                return tf.raw_ops.Empty(shape=tf.identity(shape), dtype=tf.uint8, init=False)
        try:
            step(tf.constant([2000, 1 << 20]))
        except tf.errors.ResourceExhaustedError:
            tell(float(v.numpy().max()))
        step(tf.constant([20, 1 << 20]))
        tell(float(v.numpy().min()))
    """)
    assert output.told == [1, 2]


def test_a_new_iterator_is_not_taken_for_an_earlier_one_at_its_address(run):
    output = run("""
        tfalloc("mem=2GB")
        v = tf.Variable([0.0])
        @tf.function
        def step(iterator):
            value, shape = next(iterator)
            with tf.control_dependencies([v.assign(value)]):
                return tf.raw_ops.Empty(shape=shape, dtype=tf.uint8, init=False)
        def batches(value, mib):
            with tf.device("CPU:0"):
                return tf.data.Dataset.from_tensors(([value], [mib, 1 << 20]))
        small, large = batches(1.0, 1), batches(2.0, 2000)
        for data in [small] * 10 + [large] * 5:
            try:
                step(iter(data))
            except tf.errors.ResourceExhaustedError:
                tell(float(v.numpy()[0]))
    """)
    assert output.told == [1] * 5


def mebibytes(table):
    """Returns the rows of `%tfalloc vars`."""
    rows = re.findall(r"^ *([\d,]+) MiB  (.*)$", table, re.MULTILINE)
    return {label: int(size.replace(",", "")) for size, label in rows}


@pytest.mark.core
def test_a_kernel(new_kernel, new_machine):
    machine = new_machine("16384", GPUSIM_DRIVER="570")
    kernel = new_kernel(env=machine.env)
    assert "holds no GPU memory" in kernel.ok("%tfalloc vars").stdout
    kernel.ok("%tfalloc mem=2GB")
    kernel.ok(TAKE + "def train(n):\n    a = take(n); b = take(n)")

    failure = kernel.fails("small = take(32); train(700)")
    assert "small (32 MiB)" in failure.stderr and "allocator" not in failure.stderr
    assert kernel.eval("__import__('sys').last_traceback.tb_next.tb_next.tb_frame.f_locals") == {
        "n": 700,
        "a": "<freed, since it held GPU memory>",
    }
    kernel.ok("train(600)")
    traced = kernel.fails("tf.function(lambda held: [held, take(1200)])(take(600))")
    assert "traceback" not in traced.stderr
    assert "tfalloc_magic" not in traced.error or sys.version_info < (3, 11)
    kernel.ok("def batches():\n    a = take(700); yield; take(700)")
    assert "traceback" not in kernel.fails("list(batches())").stderr
    kernel.ok("train(600)")
    closure = "def outer(a):\n    (lambda: [a, take(700)])()\nouter(take(700))"
    assert "traceback" not in kernel.fails(closure).stderr
    kernel.ok("train(600)")
    kernel.ok("""
        def careful():
            try: take(2000)
            except Exception as error: yield error
            yield "goes on"
        paused = careful()
    """)
    kernel.fails("raise next(paused)")
    assert kernel.eval("next(paused)") == "goes on"
    assert "8 GiB of 16 GiB" in kernel.ok(failure.stderr.splitlines()[-1]).stdout
    kernel.ok("train(700); del small")
    wait_until(lambda: machine.usage(0) == {kernel.pid: CONTEXT + CHUNK})

    kernel.ok("""
        class Unhashable(type): __hash__ = None
        class Model(metaclass=Unhashable): pass
        model = Model(); model.me = model; model.parts = {"w": [take(300)]}
        model.v = tf.Variable(np.zeros(20 << 20, "uint8"))
        alias, value = model, model.v.value()
        view = tf.reshape(model.parts["w"][0], [-1])[: 1 << 20]
        take(64)
    """)
    kernel.fails("def fail():\n    local = take(40); 1 / 0\nfail()")
    kernel.ok("take(500);")
    rows = mebibytes(kernel.ok("%tfalloc vars").stdout)
    total = rows.pop("in all")
    assert total == sum(rows.values()) == machine.usage(0)[kernel.pid]
    by_name = {re.sub(r"\d+", "n", label.split("  ")[0]): size for label, size in rows.items()}
    assert (by_name["model"], by_name["value"]) == (300, 20), rows
    assert (by_name["Out[n]"], by_name["the last traceback"]) == (64, 40)
    assert by_name["CUDA's context and libraries"] == CONTEXT
    assert any(label.startswith("model") and "alias" in label for label in rows)

    kernel.ok("take(500);\n%tfalloc suspend")
    steps = Driver(machine).steps(kernel.pid)
    asleep = mebibytes(kernel.ok("%tfalloc vars").stdout)
    assert Driver(machine).steps(kernel.pid) == steps
    assert max(asleep.values()) == CONTEXT + CHUNK + 448  # It has trimmed first.
    assert "6 GiB of 16 GiB" in kernel.ok("%tfalloc mem=6GB").stdout
    kernel.ok("del model, alias, view, value; take(4000);")
    assert "Gave back 4.2 GiB" in kernel.ok("%tfalloc trim").stdout
    trimmed = mebibytes(kernel.ok("%tfalloc vars").stdout)
    gaps = CHUNK + (4 * CHUNK - 64 - 40)  # Beside the scratch, and beside Out[n] and the traceback.
    assert trimmed["gaps between tensors, which a trim cannot give back"] == gaps


def test_vars_names_those_who_share_a_part_and_not_those_who_share_a_scrap(run):
    output = run("""
        tfalloc("mem=2GB")
        def build():
            weights, other, scrap = (
                tf.raw_ops.Empty(shape=[size], dtype=tf.uint8) for size in (64 << 20, 32 << 20, 8)
            )
            layer = {"weights": [weights]}
            return [layer, scrap], {"layers": [layer]}, [[scrap], other]
        vars(sys.modules["__main__"]).update(zip(["model", "head", "unrelated"], build()))
        tell(upkeep.list_variables())
    """)
    rows = mebibytes(output.told[0])
    assert (rows["model  (also held by head)"], rows["unrelated"]) == (64, 32)


def test_a_kept_worker(new_kernel, new_machine):
    machine = new_machine("16384")
    kernel = new_kernel(env=machine.env)
    kernel.ok("%tfalloc mem=2GB isolate=all")
    kernel.ok(TAKE + "tape = tf.GradientTape(); x = take(1024)")
    (pid,) = machine.usage(0)
    failure = kernel.fails("y = take(2048)").error
    assert "x (1 GiB)" in failure
    kernel.ok(failure.splitlines()[-1])
    kernel.ok("y = take(2048); tape")
    assert machine.usage(0) == {pid: CONTEXT + CHUNK + 3072}
    assert "y (2 GiB)" in kernel.fails("%tfalloc mem=2GB").error
    assert mebibytes(kernel.ok("%tfalloc vars").stdout)["y"] == 2048
    kernel.ok("del x, y")
    wait_until(lambda: machine.usage(0) == {pid: CONTEXT + CHUNK})
    assert "python" not in kernel.ok("%tfalloc release --dry-run").stdout

    failure = kernel.fails("%%tf_isolated keep mem=1GB\ntake(1024);").error
    assert failure.splitlines()[-1] == "%%tf_isolated keep mem=8GB"
    kernel.ok(f"{failure.splitlines()[-1]}\ntake(1024);")
    assert list(machine.usage(0)) == [pid]
    kernel.ok("%tfalloc mem=off")
    kernel.ok("big = take(12000)")
    assert machine.usage(0)[pid] > 12000
