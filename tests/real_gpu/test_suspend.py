"""Suspending on a real GPU, with driver 570 or later. The driver's own state is the witness.

Each test takes little memory, or queues for it, so they can all run side by side, with
`-n 12 --dist load`. TFALLOC_SUSPEND_CYCLES=100 gives the long run.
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

from tests.real_gpu.trainers import TENSORFLOW, TORCH, TRAINERS
from tests.support.kernels import Kernel, wait_until
from tfalloc_magic.gpus.checkpoint import Checkpointer, State

pytestmark = pytest.mark.gpu

CYCLES = int(os.environ.get("TFALLOC_SUSPEND_CYCLES", "12"))
SETTINGS = "%tfalloc gpu=0 mem=4GB wait=10m"
NAMES = {source: name for name, source in TRAINERS.items()}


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


def stays_suspended(kernel, seconds):
    """Returns whether it is off the GPU at every look. The time is what is being tested."""
    deadline = time.monotonic() + seconds
    while suspended(kernel.pid) and time.monotonic() < deadline:
        time.sleep(0.2)
    return suspended(kernel.pid) and "Resumed" not in kernel.ok("1").text


def test_an_idle_tensorflow_stays_off_the_gpu_for_a_minute(new_kernel):
    kernel = new_kernel()
    kernel.ok(f"{SETTINGS} suspend=now")
    kernel.ok("import tensorflow as tf; t = tf.ones((8, 8)); float((t @ t)[0, 0])")
    assert stays_suspended(kernel, 60)
    assert kernel.ok("float((t @ t)[0, 0])").value == "8.0"


@pytest.mark.timeout(900)
def test_notebooks_take_turns_with_shares_of_over_half(trainer, tmp_path):
    turn = "began = time.time(); losses += [step(), step()]; turns += [(began, time.time())]"
    settings = ["demand"] + ["now"] * (7 if trainer is TORCH else 1)

    def work(kernel, setting):
        kernel.ok(f"import time, {NAMES[trainer]}")
        kernel.ok(f"%tfalloc gpu=0 frac=0.51 wait=10m suspend={setting}", timeout=600)
        kernel.ok(trainer + "    losses, turns = [], []", timeout=600)
        for _ in range(2):
            kernel.ok(f"weights * 1; {turn}", timeout=600)
        return kernel.eval("(losses, turns)")

    with ExitStack() as stack, ThreadPoolExecutor(9) as pool:
        expected = pool.submit(ordinary_losses, tmp_path, trainer, 4)
        kernels = [stack.enter_context(Kernel(tmp_path)) for _ in settings]
        results = list(pool.map(work, kernels, settings))
    assert [losses for losses, _ in results] == [expected.result()] * len(settings)
    moments = [
        moment for turn in sorted(t for _, turns in results for t in turns) for moment in turn
    ]
    assert moments == sorted(moments)


def test_an_unchanged_notebook_and_its_clean_exit(new_kernel, trainer, tmp_path):
    kernel = new_kernel()
    kernel.ok("%tfalloc suspend=now")
    kernel.ok(trainer + "    losses = [step()]; rows = open('rows', 'w'); rows.write('kept')")
    assert suspended(kernel.pid)
    for cell in ("import matplotlib.pyplot as plt; plt.plot(losses); plt.show()", "!ls"):
        assert "Resumed" not in kernel.ok(cell).text, cell
    assert kernel.reply_to(kernel.client.complete("weights.sha"))["status"] == "ok"
    assert kernel.reply_to(kernel.client.inspect("weights"))["found"]
    wait_until(lambda: suspended(kernel.pid))
    kernel.ok("import numpy, types; hidden = types.SimpleNamespace(weights=weights)")
    unseen = "vars(hidden)['weights']"  # Only the guardian can tell that this needs the GPU.
    direct = f"numpy.asarray({unseen})" if trainer is TENSORFLOW else f"{unseen} * 1"
    for cell in ("weights", "weights * 1", "hidden.weights * 1", "hidden", direct):
        result = kernel.ok(cell, timeout=30)
        assert "1., 2., 3., 4." in result.value and suspended(kernel.pid), cell
    assert "Resumed in" in kernel.ok("losses.append(step())").text
    losses = kernel.eval("losses")
    process = kernel.manager.provisioner.process
    assert suspended(kernel.pid)
    kernel.manager.shutdown_wait_time = 15  # After half of this it is sent SIGTERM.
    kernel.manager.shutdown_kernel()
    assert process.returncode == 0 and (tmp_path / "rows").read_text() == "kept"
    assert losses == ordinary_losses(tmp_path, trainer, 2)


def test_a_data_loaders_pin_thread_does_not_resume_it(new_kernel):
    pytest.importorskip("torch")
    kernel = new_kernel()
    kernel.ok(f"{SETTINGS} suspend=now")
    kernel.ok("""
        import torch
        options = dict(num_workers=2, pin_memory=True, persistent_workers=True)
        loader = torch.utils.data.DataLoader(torch.arange(64.0), batch_size=8, **options)
        def total(): return sum(batch.cuda().sum().item() for batch in loader)
        total()
    """)
    assert stays_suspended(kernel, 12)  # That thread wakes every 5 s.
    assert kernel.ok("total()").value == "2016.0"


def test_two_notebooks_with_no_share_take_turns(new_kernel, tmp_path):
    pytest.importorskip("torch")
    first, second = new_kernel(), new_kernel()
    for kernel in (first, second):
        kernel.ok("%tfalloc suspend=1h")
        kernel.ok(TORCH + "    import time; losses = [step()]")
    wait_until(lambda: suspended(first.pid))
    # The second trains on, and so holds still while the first is restored.
    cell = second.start("""
        import os
        print(flush=True)
        while not os.path.exists("done"): losses.append(step()); time.sleep(0.05)
    """)
    second.read_until(cell, lambda result: result.stdout)
    assert "Resumed in" in first.ok("losses.append(step())").text
    (tmp_path / "done").touch()
    assert second.finish(cell).reply["status"] == "ok"
    losses = second.eval("losses")
    expected = ordinary_losses(tmp_path, TORCH, len(losses))
    assert (first.eval("losses"), losses) == (expected[:2], expected)


def test_a_suspended_kernel_reads_the_gpus_and_survives_other_callers_of_nvml(new_kernel):
    kernel = new_kernel()
    kernel.ok(f"{SETTINGS} suspend=now\nimport tfalloc_magic, pynvml")
    kernel.ok("import tensorflow as tf; t = tf.ones(3)")
    result = kernel.ok("%tfalloc\nbool(tfalloc_magic.snapshot().cards[0].free)", timeout=20)
    assert result.value == "True" and "Resumed" not in result.text and suspended(kernel.pid)
    assert kernel.ok("pynvml.nvmlInit(); pynvml.nvmlDeviceGetCount() > 0", 20).value == "True"


@pytest.mark.timeout(1800)
def test_cycles_at_random_moments_change_no_bit(new_kernel, trainer, tmp_path):
    kernel, chance, cycles = new_kernel(), random.Random(0), 0
    kernel.ok(f"{SETTINGS} suspend=0.05s")
    kernel.ok(trainer + "    import threading, time; losses = [step()]")
    while cycles < CYCLES:
        kind = chance.choice(["timer", "thread"])
        if kind == "timer":  # The cell may come before, during or after the suspension.
            time.sleep(chance.uniform(0.2, 1.2))
            said = kernel.ok("losses += [step() for _ in range(3)]").text
        else:  # So may the thread's first step.
            work = "lambda: losses.extend(step() for _ in range(3))"
            kernel.ok(f"t = threading.Timer({chance.uniform(0, 1)}, {work}); t.start()")
            said = kernel.ok("%tfalloc suspend").text + kernel.ok("t.join()").text
        cycles += said.count("Resumed in")
    losses = kernel.eval("losses")
    assert len(losses) % 3 == 1 and losses == ordinary_losses(tmp_path, trainer, len(losses))


@pytest.mark.parametrize(
    ("cell", "words"),
    [
        ("pass", "has left the GPU"),
        ("import torch.cuda.nccl; torch.cuda.nccl.all_reduce([t])", "NCCL"),
        ("with torch.profiler.profile(): t.sum().item()", "still holds"),
        ("handle = t.untyped_storage()._share_cuda_()", "CUDA IPC"),
    ],
)
def test_what_the_driver_cannot_checkpoint_is_only_trimmed(new_kernel, cell, words):
    pytest.importorskip("torch")
    kernel = new_kernel()
    kernel.ok(f"import torch; t = torch.ones(8, device='cuda')\n{cell}")
    assert words in kernel.ok("%tfalloc suspend").stdout
    assert suspended(kernel.pid) == (cell == "pass")
    assert kernel.eval("t.sum().item()") == 8


def test_a_kept_worker_leaves_the_gpu_empty_and_starts_warm(new_kernel, tmp_path):
    kernel, settings = new_kernel(), "keep suspend=now mem=4GB wait=10m out=losses"
    kernel.isolated(TENSORFLOW + "    losses = [step()]", settings)
    for _ in range(2):
        assert not descendants_on_gpu(kernel)
        assert "Resumed in" in kernel.isolated("losses += [step()]", settings).text
    assert kernel.eval("losses") == ordinary_losses(tmp_path, TENSORFLOW, 3)
