"""PyTorch, JAX, CuPy and Keras on a real GPU, as nvidia-smi shows them.

Each test counts only its own processes, so they can run side by side if the GPU has room.
"""

import importlib.util
import os
import subprocess
import sys

import psutil
import pytest

from tests.isolation.frameworks.others import cells
from tests.support.kernels import isolated
from tests.support.scripts import command

pytestmark = pytest.mark.gpu

SHARE = 4096
# For each framework: a first operation, which loads its libraries, and 64 MiB more.
STEPS = {
    "torch": (
        "import torch; a = torch.ones(512, 512, device='cuda'); (a @ a).sum().item()",
        "torch.ones(16 << 20, device='cuda')",
    ),
    "jax": (
        "import jax.numpy as jnp; a = jnp.ones((512, 512)); float((a @ a).sum())",
        "jnp.ones(16 << 20).block_until_ready()",
    ),
    "cupy": (
        "import cupy; a = cupy.ones((512, 512), 'f'); float((a @ a)[0, 0])",
        "cupy.ones(16 << 20, 'f')",
    ),
    "tensorflow": (
        "import tensorflow as tf; a = tf.ones((512, 512)); (a @ a).numpy()",
        "tf.ones(16 << 20)",
    ),
}
# Autotuning may choose another algorithm, and so another rounding, in each process.
REPEATABLE = {"XLA_FLAGS": f"{os.environ.get('XLA_FLAGS', '')} --xla_gpu_autotune_level=0".strip()}
SCRIPT = """
import os, time, traceback
try:
    exec({!r})
finally:
    print(traceback.format_exc()[-2500:], "FULL", flush=True)
    while not os.path.exists("seen"): time.sleep(0.05)
"""
QUERY = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]


def require(*modules):
    """Skips the test unless they are installed. To import them here would take seconds."""
    if missing := [name for name in modules if importlib.util.find_spec(name) is None]:
        pytest.skip(f"needs {missing[0]}")


def take(framework, steps=128):
    """Returns source that takes 64 MiB in each step. All 128 would be twice the share."""
    require(framework)
    first, more = STEPS[framework]
    keep = "kept = globals().setdefault('kept', [])"
    return f"{first}\n{keep}\nfor _ in range({steps}): kept.append({more})\n"


def held(kernel):
    """Returns the MiB that the kernel and its descendants hold, by pid."""
    family = {kernel.pid, *(p.pid for p in psutil.Process(kernel.pid).children(recursive=True))}
    rows = [line.split(", ") for line in subprocess.check_output(QUERY, text=True).splitlines()]
    return {int(pid): int(mib) for pid, mib in rows if int(pid) in family}


def assert_filled(kernel, what, result):
    figures = held(kernel)
    print(f"{what}: {figures} MiB of {SHARE}")
    assert SHARE - 900 < sum(figures.values()) <= SHARE, (what, figures, result.text[-3000:])
    assert "over its share" not in result.text, result.text[-3000:]


@pytest.fixture
def kernel(new_kernel, tmp_path):
    """A kernel with the share. If it hangs, the test's output has its stacks."""
    kernel = new_kernel()
    kernel.ok("__import__('faulthandler').dump_traceback_later(60, file=open('stacks', 'w'))")
    kernel.ok("%tfalloc gpu=0 mem=4GB threads=2")
    yield kernel
    print((tmp_path / "stacks").read_text()[-4000:])


@pytest.mark.parametrize("framework", ["torch", "jax", "cupy"])
def test_each_framework_fills_the_share_in_a_worker_and_in_the_kernel(kernel, framework):
    for cell in (isolated(take(framework), "keep out=none"), take(framework)):
        result = kernel.fails(cell)
        assert_filled(kernel, f"{framework}, {cell[:13]}", result)
        assert "raise the share" in result.text, result.text[-3000:]
        kernel.ok("%tfalloc release")


@pytest.mark.parametrize("framework", list(STEPS))
def test_a_script_fills_what_the_kernel_has_left(kernel, tmp_path, framework):
    (tmp_path / "train.py").write_text(SCRIPT.format(take(framework)))
    kernel.ok(take("cupy", 8))
    result = kernel.start(f"!{sys.executable} train.py")
    try:
        kernel.read_until(result, lambda result: "FULL" in result.stdout)
        assert_filled(kernel, f"a script of {framework}", result)
        assert len(held(kernel)) == 2
    finally:
        (tmp_path / "seen").touch()
    assert "mem=8GB" in kernel.finish(result).stdout, result.text[-3000:]


@pytest.mark.parametrize(
    ("first", "second"),
    [("torch", "jax"), ("jax", "cupy"), ("cupy", "torch"), ("tensorflow", "torch")],
)
def test_the_second_framework_gets_what_the_first_has_left(kernel, first, second):
    kernel.ok(take(first, 28))
    result = kernel.fails(take(second))
    assert_filled(kernel, f"{first}, then {second}", result)
    assert "gets only" in result.stderr, result.text[-3000:]
    if first in ("torch", "cupy"):
        assert_filled(kernel, f"{first} again", kernel.fails(take(first)))


def test_the_codes_own_limit_cannot_raise_the_cap(kernel):
    own = "import torch; torch.cuda.set_per_process_memory_fraction(0.9)\n"
    result = kernel.fails(own + take("torch"))
    assert_filled(kernel, "torch, asking for more", result)
    assert "The code asks for 0.9" in result.stderr


@pytest.mark.parametrize(("framework", "mib"), [("jax", 3001), ("jax", 4097), ("torch", 3001)])
def test_tfalloc_run_binds_a_script(framework, mib):
    report = (
        f"import os, subprocess; rows = subprocess.check_output({QUERY}, text=True).splitlines()\n"
        "print(dict(row.split(', ') for row in rows)[str(os.getpid())])"
    )
    source = f"try: exec({take(framework)!r})\nfinally: exec({report!r})"
    env = {"XLA_PYTHON_CLIENT_MEM_FRACTION": ".9"}
    words = "run", "gpu=0", f"mem={mib}MiB", "--", "-c", source
    output = command(*words, env=env, status=1)
    print(f"{framework} under tfalloc run: {output.stdout.strip()} MiB of {mib}")
    assert mib - 900 < int(output.stdout) <= mib and "raise the share" in output.stderr, output


def test_with_cap_tensorflow_jax_does_not_preallocate_and_an_overrun_is_told(new_kernel):
    kernel = new_kernel()
    kernel.ok("%tfalloc gpu=0 mem=4GB cap=tensorflow")
    result = kernel.ok(take("jax", 1))
    assert 0 < sum(held(kernel).values()) < 1500, (held(kernel), result.text)
    notice = kernel.ok(take("torch", 80)).stderr
    print(notice)
    assert notice.count("over its share of 4 GiB") == 1 and "PyTorch" in notice, notice
    assert "tfalloc" not in kernel.ok("1").stderr


@pytest.mark.parametrize(
    ("backend", "notebook"),
    [
        *((name, "KERAS") for name in ("tensorflow", "jax", "torch")),
        ("torch", "TORCH"),
        ("jax", "JAX"),
    ],
)
def test_training_goes_on_as_in_an_ordinary_kernel(new_kernel, backend, notebook):
    require(backend, "keras")
    kernel, ordinary = (new_kernel(env={"KERAS_BACKEND": backend, **REPEATABLE}) for _ in range(2))
    for each in (kernel, ordinary):
        each.ok("%tfalloc gpu=0 mem=2GB threads=2")
    for cell in getattr(cells, notebook):
        running = ordinary.start(cell)
        ours, theirs = kernel.isolated(cell), ordinary.finish(running)
        assert ours.stdout == theirs.stdout and not theirs.error, (ours.text, theirs.text)
        assert "tfalloc:" not in ours.stderr, ours.stderr
        assert held(kernel) == {}
    assert ours.stdout and held(ordinary), ours.text


def test_a_model_of_the_kernel_that_moves_to_the_gpu_is_parked(kernel):
    require("torch")
    kernel.ok("""
        import torch
        model = torch.nn.Linear(2, 1); optimizer = torch.optim.Adam(model.parameters())
    """)
    # In any process, PyTorch warns if the first op of its backward thread is one of cuBLAS's.
    step = "model(torch.ones(2).cuda()).square().backward(); optimizer.step()\n"
    assert kernel.isolated("model.cuda()\n" + step).stderr == ""
    assert kernel.eval("repr(model)").startswith("<parked Linear") and held(kernel) == {}
    count = "print(int(optimizer.state[model.weight]['step']))"
    assert kernel.isolated(step + count).stdout == "2\n"
    assert "cuda:0, which this process" in kernel.run(isolated("model.weight", "gpu=none")).text
    assert kernel.isolated(f"model.cpu()\n{count}").stdout == "2\n" and held(kernel) == {}


def test_keras_on_torch_runs_in_a_worker_without_a_gpu(new_kernel):
    require("torch")
    kernel = new_kernel(env={"KERAS_BACKEND": "torch"})
    cell = "import keras; print(keras.ops.ones(1).device.type)"
    results = [kernel.isolated(cell, words) for words in ("gpu=none", "gpu=0")]
    assert [result.stdout for result in results] == ["cpu\n", "cuda\n"]
    preloaded = "import sys; print('ke' + 'ras' in sys.modules)"
    assert kernel.isolated(preloaded).stdout == "True\n"


def test_the_doctor_finds_the_gpu_for_each_framework():
    require(*STEPS)
    report = subprocess.getoutput(f"{sys.executable} -m tfalloc_magic doctor")
    for finding in ("PyTorch sees", "JAX loads its CUDA plugin", "CuPy sees"):
        assert finding in report, report
