"""The two magics as people type them, on the simulated driver."""

import subprocess
import sys

import IPython
import pytest

from tests.gpusim.driver import Driver, holder, uuid
from tests.support.kernels import (
    HIDDEN_TENSORFLOW,
    WITHOUT_TENSORFLOW,
    Kernel,
    environment,
    isolated,
    wait_until,
)
from tfalloc_magic.settings import KEYS, Scope

TAKE = "import tensorflow as tf\nheld = tf.raw_ops.Empty(shape=[{} << 18], dtype='float32')"


@pytest.fixture(scope="module")
def eight_gpus(new_machine, tmp_path_factory):
    machine = new_machine(",".join(["8192"] * 8), CUDA_VISIBLE_DEVICES="4,6", GPUSIM_KERNELS="noop")
    with Kernel(tmp_path_factory.mktemp("notebook"), env=machine.env) as kernel:
        yield machine, kernel


@pytest.fixture
def server(eight_gpus):
    """A machine with eight GPUs, and a kernel that was given two of them."""
    yield eight_gpus
    eight_gpus[1].ok("%tfalloc reset")


def usage_during(machine, kernel, code, settings, gpu):
    """Returns what the GPU holds at the end of the cell, and the cell's result."""
    cell = kernel.start(isolated(f"{code}\ninput()\ndel held", settings), allow_stdin=True)
    kernel.client.get_stdin_msg(timeout=120)
    usage = machine.usage(gpu)
    kernel.client.input("")
    return usage, kernel.finish(cell)


@pytest.mark.core
def test_loading_imports_no_tensorflow_and_starts_no_cuda(new_machine, new_kernel):
    kernel = new_kernel(env=new_machine().env)
    kernel.ok("%tfalloc gpu=1 frac=0.5")
    assert not kernel.eval("'tensorflow' in __import__('sys').modules")
    assert not kernel.eval("'libcuda.so' in open('/proc/self/maps').read()")


def test_gpus_are_counted_among_those_given(server):
    machine, kernel = server
    assert "GPU 6" in kernel.ok("%tfalloc gpu=1").stdout
    for settings, gpu in [("", 6), ("gpu=0", 4), ("gpu=0", 4), ("gpu=1", 6)]:
        usage, result = usage_during(machine, kernel, TAKE.format(100), settings, gpu)
        assert len(usage) == 1 and kernel.pid not in usage
        assert f"GPU {gpu} as /GPU:0" in result.displays[-1]["text/plain"]
        assert not any(machine.usage(index) for index in range(8))
    with holder(machine, 4000):
        chosen = kernel.isolated("import os; print(os.environ['CUDA_VISIBLE_DEVICES'])", "gpu=auto")
    assert chosen.stdout.strip() == uuid(6)


def test_a_workers_own_workers_keep_to_the_kernels_gpu(server):
    kernel = server[1]
    kernel.ok("%tfalloc gpu=1 mem=2GB")
    result = kernel.isolated(f"""
        import os, tfalloc_magic
        print(tfalloc_magic.isolated(path="{HIDDEN_TENSORFLOW}")(os.getenv)("CUDA_VISIBLE_DEVICES"))
    """)
    assert result.stdout.strip() == uuid(6)


def test_a_returned_tensor_holds_no_gpu_memory(server):
    machine, kernel = server
    for _ in range(2):
        kernel.isolated("import tensorflow as tf\nt = tf.zeros((4096, 4096))", "gpu=0")
        assert machine.usage(4) == {}
    assert kernel.eval("t.numpy().shape") == (4096, 4096)


def test_the_line_shows_memory_against_the_share(server):
    _, kernel = server
    cell = kernel.start(
        isolated(TAKE.format(1024) + "\nimport time; time.sleep(300)", "gpu=0 mem=2GB out=none")
    )
    kernel.read_until(cell, lambda r: "1.5 GiB of 2 GiB" in r.text or "1.7 GiB of 2 GiB" in r.text)
    kernel.interrupt()
    (line,) = kernel.finish(cell).displays
    assert " of 2 GiB · released" in line["text/plain"] and "peak 1." in line["text/plain"]


def test_out_of_memory_names_the_share(server):
    result = server[1].fails(isolated(TAKE.format(3000), "gpu=0 mem=2GB"))
    assert result.reply["ename"] == "ResourceExhaustedError"
    assert "share on GPU 4 is 2 GiB" in result.error and "mem=7GB" in result.error


def test_a_cell_waits_for_its_share_and_can_be_interrupted(server):
    machine, kernel = server
    with holder(machine, 6000) as other:
        assert str(other.pid) in kernel.fails(isolated("pass", "gpu=0 frac=0.5")).error
        cell = kernel.start(isolated("x = 1", "gpu=0 frac=0.5 wait=5m"))
        kernel.read_until(cell, lambda r: "Waiting" in r.text)
        kernel.interrupt()
        assert kernel.finish(cell).reply["ename"] == "KeyboardInterrupt"
        cell = kernel.start(isolated("x = 2", "gpu=0 frac=0.5 wait=5m"))
        kernel.read_until(cell, lambda r: "Waiting" in r.text)
    kernel.finish(cell)
    assert kernel.eval("x") == 2


def test_an_idle_notebook_holds_no_gpu(server):
    machine, kernel = server
    kernel.ok("%tfalloc gpu=0 frac=0.5 isolate=all")
    kernel.ok("import tensorflow as tf\nv = tf.Variable([1.0, 2.0])")
    assert len(machine.usage(4)) == 1
    kernel.ok("%tfalloc idle=1s")
    wait_until(lambda: not machine.usage(4))
    assert kernel.ok("v.numpy().tolist(), v.device[-5:]").value == "([1.0, 2.0], 'GPU:0')"


def test_bare_tfalloc_shows_the_gpus_and_the_settings(server):
    kernel = server[1]
    kernel.ok("n = 1\n%tfalloc GPU = {n} mem='2 gb'  # mine")
    text = kernel.ok("%tfalloc").text
    assert "Simulated GPU" in text and "gpu=1 mem=2GiB" in text


@pytest.mark.parametrize(
    ("cell", "words"),
    [
        ("%tfalloc moniter", "%tfalloc monitor?"),
        ("%tfalloc release now", "takes no settings"),
        ("%tfalloc keep", "does not take keep"),
        ("%tfalloc gpu=0 frac=50", "50%"),
        ("%tfalloc gpu=2", "no GPU 2"),
        ("%%tf_isolated isolate=all\nx = 1", "does not take isolate"),
        ("%%tf_isolated timout=3\nx = 1", "timeout?"),
        ("%%tf_isolated python=/no/such\nx = 1", "no such file"),
        ("%%tf_isolated logfile=/dev/null/log\nx = 1", "/dev/null/log"),
    ],
)
def test_a_refused_line_changes_nothing(server, cell, words):
    kernel = server[1]
    error = kernel.fails(cell).error
    assert words in error and "Traceback" not in error
    assert "none given" in kernel.ok("%tfalloc").stdout


@pytest.mark.parametrize("fault", ["unload", "mismatch"])
def test_without_a_driver_the_reason_is_given_once(new_machine, new_kernel, fault):
    machine = new_machine()
    getattr(Driver(machine), fault)()
    kernel = new_kernel(env=machine.env | WITHOUT_TENSORFLOW)
    first, second = (kernel.isolated("1 + 1") for _ in range(2))
    assert first.value == second.value == "2"
    assert "CPU" in first.stderr and "driver" in first.stderr
    assert second.stderr == ""


@pytest.mark.core
def test_help_documents_every_setting(kernel):
    assert {*Scope.KERNEL.keys, *Scope.CELL.keys} == set(KEYS)
    for magic, scope in (("%tfalloc", Scope.KERNEL), ("%%tf_isolated", Scope.CELL)):
        page = kernel.ok(f"{magic}?").reply["payload"][0]["data"]["text/plain"]
        assert all(KEYS[name].help in page for name in scope.keys)


@pytest.mark.core
@pytest.mark.parametrize(
    ("typed", "completed"),
    [
        ("%tfalloc fr", ["%tfalloc frac="]),
        ("%tfalloc mo", ["%tfalloc monitor"]),
        ("%tfalloc gpu=1 loglevel=o", ["%tfalloc gpu=1 loglevel=off"]),
        (
            "%%tf_isolated gpu=0 t",
            [f"%%tf_isolated gpu=0 {n}=" for n in ("tail", "threads", "timeout")],
        ),
    ],
)
def test_tab_completes_settings(kernel, typed, completed):
    reply = kernel.reply_to(kernel.client.complete(typed))
    offered = {typed[: reply["cursor_start"]] + match for match in reply["matches"]}
    # IPython 7 adds its own completions to ours.
    assert offered >= set(completed) if IPython.version_info < (8,) else offered == set(completed)


def test_reloading_parks_a_kept_worker(kernel):
    kernel.ok("%tfalloc isolate=all")
    kernel.ok("x = 1")
    kernel.ok("%reload_ext tfalloc_magic")
    assert kernel.eval("x") == 1
    assert kernel.isolated("x + 1").value == "2"


def test_loading_the_extension_leaves_the_slow_imports_for_later():
    slow = {"multiprocessing", "psutil", "pynvml", "tfalloc_magic.gpus.model"}
    code = (
        "import sys, IPython; shell = IPython.InteractiveShell.instance(); had = {*sys.modules}\n"
        "shell.run_line_magic('load_ext', 'tfalloc_magic')\n"
        f"print({slow} & sys.modules.keys() - had)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], env=environment()) == b"set()\n"


def test_importing_the_package_imports_nothing_heavy():
    code = "import sys, tfalloc_magic; print({'numpy', 'IPython', 'pynvml'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], env=environment()) == b"set()\n"
