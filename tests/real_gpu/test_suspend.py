"""Suspending on a real GPU, with driver 570 or later. The driver's own state is the witness.

TFALLOC_SUSPEND_CYCLES=100 gives the long run, in which one suspension lasts a minute.
"""

import importlib.util
import os
import random
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psutil
import pytest

from tests.real_gpu.trainers import TENSORFLOW, TRAINERS
from tests.support.kernels import Kernel, wait_until
from tfalloc_magic.gpus import sampler
from tfalloc_magic.gpus.checkpoint import Checkpointer, State
from tfalloc_magic.suspension import support

pytestmark = pytest.mark.gpu

CYCLES = int(os.environ.get("TFALLOC_SUSPEND_CYCLES", "20"))
SETTINGS = "%tfalloc gpu=0 mem=4GB"


def suspended(pid):
    return Checkpointer(pid).state() == State.CHECKPOINTED


def descendants_on_gpu(kernel):
    """Returns the processes below the kernel that nvidia-smi lists."""
    query = ["nvidia-smi", "--query-compute-apps=pid", "--format=csv,noheader"]
    listed = set(map(int, subprocess.check_output(query).split()))
    return listed & {child.pid for child in psutil.Process(kernel.pid).children(recursive=True)}


@pytest.fixture(params=TRAINERS)
def trainer(request):
    if not importlib.util.find_spec(request.param):
        pytest.skip(f"needs {request.param}")
    return TRAINERS[request.param]


def ordinary_losses(folder, trainer, steps):
    env = {"TF_FORCE_GPU_ALLOW_GROWTH": "true", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    with Kernel(folder, env=env, load=False) as kernel:
        kernel.ok(trainer)
        return kernel.eval(f"[step() for _ in range({steps})]")


def test_an_unchanged_notebook(new_kernel, trainer, tmp_path):
    kernel = new_kernel()
    kernel.ok("%tfalloc suspend=now")
    kernel.ok(trainer + "    losses = [step()]; rows = open('rows', 'w'); rows.write('kept')")
    assert suspended(kernel.pid)
    for cell in ("import matplotlib.pyplot as plt; plt.plot(losses); plt.show()", "!ls"):
        assert "Resumed" not in kernel.ok(cell).stderr, cell
    assert kernel.reply_to(kernel.client.complete("weights.sha"))["status"] == "ok"
    assert kernel.reply_to(kernel.client.inspect("weights"))["found"]
    wait_until(lambda: suspended(kernel.pid))
    kernel.ok("import types; hidden = types.SimpleNamespace(weights=weights)")
    for cell in ("weights", "weights * 1", "hidden.weights * 1", "hidden"):
        result = kernel.ok(cell)
        assert "1., 2., 3., 4." in result.value and suspended(kernel.pid), cell
    assert "Resumed in" in kernel.ok("losses.append(step())").stderr
    losses = kernel.eval("losses")
    process = kernel.manager.provisioner.process
    kernel.manager.shutdown_kernel()
    assert process.returncode == 0 and (tmp_path / "rows").read_text() == "kept"
    assert losses == ordinary_losses(tmp_path, trainer, 2)


def test_a_suspended_kernel_reads_the_gpus_and_survives_other_callers_of_nvml(new_kernel):
    kernel = new_kernel()
    kernel.ok(f"{SETTINGS} suspend=now\nimport tfalloc_magic, pynvml")
    kernel.ok("import tensorflow as tf; t = tf.ones(3)")
    result = kernel.ok("%tfalloc\nbool(tfalloc_magic.snapshot().cards[0].free)", timeout=20)
    assert (result.value, result.stderr) == ("True", "") and suspended(kernel.pid)
    assert kernel.ok("pynvml.nvmlInit(); pynvml.nvmlDeviceGetCount() > 0", 20).value == "True"


@pytest.mark.timeout(1800)
def test_cycles_at_random_moments_change_no_bit(new_kernel, trainer, tmp_path):
    kernel, chance, cycles = new_kernel(), random.Random(0), 0
    kernel.ok(f"{SETTINGS} suspend=0.05s")
    kernel.ok(trainer + "    import threading, time; losses = [step()]")
    long_pauses = [CYCLES // 2] * (CYCLES >= 100)
    while cycles < CYCLES:
        kind = chance.choice(["timer", "thread"])
        if long_pauses and cycles >= long_pauses[0]:
            long_pauses.pop()
            wait_until(lambda: suspended(kernel.pid))
            time.sleep(60)
        if kind == "timer":  # The cell may come before, during or after the suspension.
            time.sleep(chance.uniform(0.2, 1.2))
            said = kernel.ok("losses += [step() for _ in range(3)]").stderr
        else:  # So may the thread's first step. If it is at work, the suspension is refused.
            work = "lambda: losses.extend(step() for _ in range(3))"
            kernel.ok(f"t = threading.Timer({chance.uniform(0, 1)}, {work}); t.start()")
            said = kernel.run("%tfalloc suspend").stderr + kernel.ok("t.join()").stderr
        cycles += said.count("Resumed in")
    losses = kernel.eval("losses")
    assert len(losses) % 3 == 1 and losses == ordinary_losses(tmp_path, trainer, len(losses))


@pytest.mark.parametrize(
    ("cell", "words"),
    [
        ("pass", None),
        ("import torch.cuda.nccl; torch.cuda.nccl.all_reduce([t])", "NCCL"),
        ("handle = t.untyped_storage()._share_cuda_()", "CUDA IPC"),
    ],
)
def test_what_the_driver_cannot_suspend_is_seen_without_trying(new_kernel, cell, words):
    pytest.importorskip("torch")
    kernel, snapshot = new_kernel(), sampler.cards()
    kernel.ok(f"import torch; t = torch.ones(8, device='cuda'); {cell}")
    reason = support.why_not(snapshot, [snapshot.cards[0].uuid], kernel.pid)
    assert words in reason if words else reason is None


def test_a_kept_worker_leaves_the_gpu_empty_and_starts_warm(new_kernel, tmp_path):
    kernel, settings = new_kernel(), "keep suspend=now mem=4GB out=losses"
    kernel.isolated(TENSORFLOW + "    losses = [step()]", settings)
    for _ in range(2):
        assert not descendants_on_gpu(kernel)
        assert "Resumed in" in kernel.isolated("losses += [step()]", settings).stderr
    assert kernel.eval("losses") == ordinary_losses(tmp_path, TENSORFLOW, 3)


@pytest.mark.timeout(900)
def test_eight_notebooks_take_turns_with_shares_of_over_half(trainer, tmp_path):
    turn = "began = time.time(); losses += [step(), step()]; turns += [(began, time.time())]"

    def work(kernel, setting):
        kernel.ok(f"%tfalloc gpu=0 frac=0.51 cap=all wait=10m suspend={setting}", timeout=600)
        kernel.ok(trainer + "    import time; losses, turns = [], []", timeout=600)
        for _ in range(3):
            kernel.ok(f"weights * 1; {turn}", timeout=600)
        return kernel.eval("(losses, turns)")

    with ExitStack() as stack, ThreadPoolExecutor(8) as pool:
        kernels = [stack.enter_context(Kernel(tmp_path)) for _ in range(8)]
        results = list(pool.map(work, kernels, ["now"] * 6 + ["demand"] * 2))
    expected = ordinary_losses(tmp_path, trainer, 6)
    assert [losses for losses, _ in results] == [expected] * 8
    moments = [
        moment for turn in sorted(t for _, turns in results for t in turns) for moment in turn
    ]
    assert moments == sorted(moments)
