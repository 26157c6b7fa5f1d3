"""Shares on a real GPU, as nvidia-smi shows them. The GPU must be otherwise idle."""

import subprocess
from contextlib import ExitStack, contextmanager

import pytest

from tests.support.kernels import wait_until
from tests.support.scripts import script, start

pytestmark = pytest.mark.gpu

TRAIN = """
import numpy as np, tensorflow as tf
x = np.random.default_rng(0).normal(size=(256, 16, 16, 3)).astype("f")
model = tf.keras.Sequential([
    tf.keras.layers.Conv2D(8, 3), tf.keras.layers.GlobalAveragePooling2D(), tf.keras.layers.Dense(1)
])
model.compile("adam", "mse")
loss = model.fit(x, x.mean(axis=(1, 2, 3)) + 1, epochs=4, verbose=0).history["loss"]
assert loss[-1] < loss[0]
"""
FILL = """
import tensorflow as tf
with tf.device("GPU:0"):
    tf.matmul(tf.ones((512, 512)), tf.ones((512, 512))).numpy()
try:
    while True:
        take({step})
except tf.errors.ResourceExhaustedError:
    print("full", flush=True)
input()
"""
BOILERPLATE = """
import tensorflow as tf
gpus = tf.config.list_physical_devices("GPU")
tf.config.set_visible_devices(gpus[0], "GPU")
tf.config.experimental.set_memory_growth(gpus[0], True)
"""
SESSION = """
import tensorflow as tf
config = tf.compat.v1.ConfigProto()
config.gpu_options.per_process_gpu_memory_fraction = 0.9
tf.compat.v1.Session(config=config)
"""


def memory(field):
    """Returns the first GPU's "used" or "free" memory in MiB, according to nvidia-smi."""
    query = [
        "nvidia-smi",
        "-i",
        "0",
        f"--query-gpu=memory.{field}",
        "--format=csv,noheader,nounits",
    ]
    return int(subprocess.check_output(query))


@pytest.fixture
def idle():
    """What the empty GPU shows, in MiB."""
    wait_until(lambda: memory("used") < 64, 20)
    return memory("used")


@contextmanager
def jobs(tmp_path, *pairs):
    """Starts `tfalloc run` for each pair of settings and source, and yields the processes."""
    with ExitStack() as stack:
        started = []
        for number, (line, source) in enumerate(pairs):
            words = ["-m", "tfalloc_magic", "run", "gpu=0", "threads=2", *line.split(), "--", "-c"]
            log = stack.enter_context(open(tmp_path / f"{number}.log", "w"))
            started.append(stack.enter_context(start([*words, script(source)], stderr=log)))
            stack.callback(started[-1].kill)
        try:
            yield started
        except AssertionError:
            for log in sorted(tmp_path.glob("*.log")):
                print(log.name, log.read_text()[:1500], "...", log.read_text()[-1500:])
            raise


def test_a_filled_share_stays_within_its_bounds(tmp_path, idle):
    total = memory("free") + idle
    cases = [
        ("mem=4096MiB", 4096, ""),
        ("mem=4097MiB", 4097, TRAIN),
        ("frac=0.05", total * 0.05, BOILERPLATE),
        ("mem=3001MiB", 3001, "import tensorflow as tf\nassert tf.test.gpu_device_name()"),
        ("mem=3333MiB", 3333, SESSION),
    ]
    sources = [(line, first + FILL.format(step=32)) for line, _, first in cases]
    with jobs(tmp_path, *sources) as started:
        assert [job.stdout.readline() for job in started] == ["full\n"] * len(cases)
        # In a container nvidia-smi may not list our pids, so a footprint is what an exit frees.
        for job, (line, share, _) in zip(started, cases, strict=True):
            before = memory("used")
            job.kill()
            job.wait()
            wait_until(lambda before=before: memory("used") < before - 1000, 10)
            footprint = before - memory("used")
            print(f"{line}: {footprint} MiB of {share:.0f}")
            assert share - 600 < footprint <= share


def test_two_halves_train_side_by_side(tmp_path, idle):
    total = memory("free") + idle
    source = TRAIN + "print('trained', flush=True)\ninput()"
    # The second starts when the first holds all of its half.
    with jobs(tmp_path, ("frac=0.5 growth=off", source)) as (first,):
        wait_until(lambda: memory("used") > 0.45 * total or first.poll() is not None)
        (tmp_path / "second").mkdir()
        with jobs(tmp_path / "second", ("frac=0.5 growth=off", source)) as (second,):
            assert [first.stdout.readline(), second.stdout.readline()] == ["trained\n"] * 2
            assert memory("used") > total - 1200


def test_six_jobs_of_three_tenths_run_three_at_a_time(tmp_path, idle):
    source = """
        import time
        began = time.monotonic()
        take(1024)
        time.sleep(2)
        print(began, time.monotonic())
    """
    with jobs(tmp_path, *[("frac=0.3 wait=5m growth=off", source)] * 6) as started:
        assert [job.wait(120) for job in started] == [0] * 6
        spans = [tuple(map(float, job.stdout.read().split())) for job in started]
    assert max(sum(began <= at < end for began, end in spans) for at, _ in spans) == 3
