"""Isolated cells on a real GPU, which must be otherwise idle. nvidia-smi is the witness."""

import importlib.util
import subprocess
import sys

import pytest

from tests.support.kernels import Kernel, isolated, wait_until

pytestmark = pytest.mark.gpu

BUILD = """
    import numpy as np, tensorflow as tf
    from tensorflow import keras
    keras.utils.set_random_seed(0)
    x = np.random.rand(2048, 32).astype("float32"); y = x.sum(axis=1)
    data = tf.data.Dataset.from_tensor_slices((x, y)).shuffle(2048).batch(64)
    layers = [keras.layers.Dense(64, "relu"), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input((32,)), *layers])
    model.compile("adam", "mse")
"""
FIT = "losses += model.fit(data, epochs=2, verbose=0).history['loss']"


def smi(query):
    command = ["nvidia-smi", "--id=0", f"--query-{query}", "--format=csv,noheader,nounits"]
    return [int(line) for line in subprocess.check_output(command, text=True).split()]


def held():
    """Returns the MiB that all processes hold on the first GPU."""
    return sum(smi("compute-apps=used_memory"))


@pytest.fixture(scope="module")
def gpu_kernel(tmp_path_factory):
    with Kernel(tmp_path_factory.mktemp("notebook")) as kernel:
        yield kernel


@pytest.fixture
def kernel(gpu_kernel):
    gpu_kernel.ok("%tfalloc gpu=0\nlosses = []")
    yield gpu_kernel
    gpu_kernel.ok("%tfalloc reset")


def test_after_a_cell_the_gpu_is_empty_and_another_framework_can_take_it(kernel):
    for _ in range(2):
        result = kernel.isolated(
            "import tensorflow as tf\nt = tf.ones((4096, 4096))\nt.device", "growth=off"
        )
        assert "GPU:0" in result.value and result.stderr == ""
        assert held() == 0 and smi("gpu=memory.used")[0] < 64
    assert kernel.eval("float(t.numpy().sum())") == 4096 * 4096
    if importlib.util.find_spec("torch") is None:
        pytest.skip("needs PyTorch as the other framework")
    most = int(smi("gpu=memory.total")[0] * 0.95) << 20
    code = f"import torch; print(torch.empty({most}, dtype=torch.uint8, device='cuda').numel())"
    assert int(subprocess.check_output([sys.executable, "-c", code])) == most


@pytest.mark.parametrize("share", [4097, 9000])
def test_a_filled_share_stays_within_its_bounds_in_a_worker(kernel, share):
    fill = "import tensorflow as tf\nkept = []\nwhile True: kept.append(tf.ones((16, 1024, 1024)))"
    result = kernel.fails(isolated(fill, f"mem={share}MiB keep out=none"))
    assert share - 1024 < held() <= share
    assert "ResourceExhaustedError" in result.error and "mem=" in result.error
    kernel.isolated("del kept", f"mem={share}MiB")
    assert held() == 0


def test_a_killed_worker_leaves_the_gpu_empty(kernel):
    code = "import os, tensorflow as tf\ntf.ones(1 << 28)\nos.kill(os.getpid(), 9)"
    assert "SIGKILL" in kernel.fails(isolated(code)).error
    assert held() == 0


def test_fit_release_and_a_continued_fit(kernel):
    kernel.isolated(f"{BUILD}    {FIT}\n    {FIT}")
    in_one_go = kernel.eval("losses")
    kernel.ok("losses = []\n%tfalloc isolate=all idle=3s frac=0.25")
    kernel.ok(BUILD)
    kernel.ok(FIT)
    assert held() > 400
    wait_until(lambda: held() == 0)
    kernel.ok(FIT)
    assert kernel.eval("losses") == in_one_go
    assert in_one_go[-1] < in_one_go[0]


def test_workers_share_compiled_programs(kernel):
    code = """
        import os, pathlib, tensorflow as tf
        tf.function(lambda a: tf.tanh(a) @ a + 7, jit_compile=True)(tf.ones((33, 33)))
        cache = pathlib.Path(os.environ["XDG_CACHE_HOME"], "tfalloc", "xla")
        print(sorted((str(path), path.stat().st_mtime_ns) for path in cache.glob("*/*.pb")))
    """
    before = kernel.isolated(code.replace("+ 7", "+ 8")).stdout
    first, second = (kernel.isolated(code).stdout for _ in range(2))
    assert before != first == second


def test_a_sweep_shares_the_gpu(kernel):
    kernel.ok("""
        from tfalloc_magic import Executor
        def trial(n):
            import tensorflow as tf
            return float(tf.reduce_sum(tf.ones((512, 512)) @ tf.ones((512, 512)) * n))
        with Executor(6, gpu="auto", frac=0.3) as executor:
            results = list(executor.map(trial, range(8)))
    """)
    assert kernel.eval("results") == [n * 512.0**3 for n in range(8)]
    assert held() == 0
