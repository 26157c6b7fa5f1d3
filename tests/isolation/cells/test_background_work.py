"""No timer releases a worker under running work, and housekeeping holds no worker."""

import re
from pathlib import Path

import pytest

from tests.support.background import HOUSEKEEPING, PRELUDE, WORK, open_gate, prepare
from tests.support.kernels import wait_until
from tests.support.processes import PID, alive, waiting_for

FIND = "tfalloc_magic.isolation.activity.unfinished_work()"


@pytest.fixture
def folder(tmp_path):
    return prepare(tmp_path)


def start(kernel, folder, cell):
    """Runs the cell in a worker whose idle time then ends at once. Returns the worker's pid."""
    kernel.ok("%tfalloc isolate=all idle=1h")
    pid = int(kernel.ok(f"__import__('os').chdir({str(folder)!r})\n{PRELUDE}\n{PID}").value)
    kernel.ok(cell)
    kernel.ok("%tfalloc idle=0.1s")
    return pid


def test_work_finishes_and_then_the_worker_is_released(bare_kernel, folder):
    pid = start(bare_kernel, folder, WORK["thread on I/O"][0])
    assert wait_until(lambda: waiting_for(pid)) == "thread train"
    assert "release waits for thread train" in bare_kernel.ok("%tfalloc").text
    for name in ("Popen", "task", "nohup", "process pool", "%%bash --bg"):
        bare_kernel.ok("%tfalloc idle=1h")
        open_gate(folder)
        wait_until(lambda: bare_kernel.ok(FIND).value == "[]")
        cell, phrase = WORK[name]
        bare_kernel.ok(cell)
        bare_kernel.ok("%tfalloc idle=0.1s")
        wait_until(lambda: waiting_for(pid) or not alive(pid))
        assert alive(pid) and wait_until(lambda: waiting_for(pid)).startswith(phrase), name
    open_gate(folder)
    wait_until(lambda: not alive(pid))
    assert "still running" not in bare_kernel.ok("pass").text


@pytest.mark.core
def test_housekeeping_holds_no_worker(bare_kernel, folder):
    cell = "lock = mp.get_context('spawn').Lock(); os.symlink(lock._semlock.name[1:], 'lock')"
    pid = start(bare_kernel, folder, HOUSEKEEPING + cell)
    wait_until(lambda: not alive(pid))
    text = bare_kernel.ok("pass").text
    assert "still running" not in text and "killed" not in text
    assert not Path(f"/dev/shm/sem.{(folder / 'lock').readlink()}").exists()
    assert "leaked" not in text


def test_the_registry_gets_a_programs_name_and_not_its_arguments(bare_kernel, folder):
    pid = start(bare_kernel, folder, "child = subprocess.Popen(['cat', 'gate', 'SECRET'])")
    assert re.fullmatch(r"process \d+ \(cat\)", wait_until(lambda: waiting_for(pid)))
    assert "SECRET" not in Path("/proc/net/unix").read_text(errors="replace")


def test_tensorflows_and_tensorboards_threads_hold_no_worker(kernel, folder):
    cell = """
        import tensorflow as tf
        from tensorboard.summary.writer.event_file_writer import EventFileWriter
        writers = tf.summary.create_file_writer("logs"), EventFileWriter("logs")
        numbers = tf.data.Dataset.from_generator(lambda: iter(range(99)), tf.int32)
        batches = iter(numbers.map(lambda n: n + 1, num_parallel_calls=2).prefetch(2))
        next(batches)
    """
    pid = start(kernel, folder, cell)
    wait_until(lambda: not alive(pid))
    assert "still running" not in kernel.ok("%tfalloc").text


def test_an_explicit_release_goes_ahead_and_says_what_it_ended(bare_kernel, folder):
    cell = """
        threading.Thread(target=job, name="train\\x1b[2J", daemon=True).start()
        asyncio.create_task(download())
        subprocess.Popen(["/bin/sleep", "300"])
    """
    pid = start(bare_kernel, folder, cell)
    for line in ("%tfalloc release --dry-run", "%tfalloc release"):
        assert alive(pid)
        text = bare_kernel.ok(line).text
        assert all(part in text for part in ("thread train?[2J", "task download", "(sleep)"))
    assert not alive(pid)
