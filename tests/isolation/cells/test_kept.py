"""A worker that is kept between cells, and how it is released or dies."""

import os
import signal

import pytest

from tests.support.kernels import (
    wait_until,
)
from tests.support.processes import PID, alive


def pid_of(kernel, settings=""):
    return int(kernel.isolated(f"print({PID})", settings).stdout)


def in_kernel(kernel, expression):
    """Evaluates by a silent request, as a variable inspector does, which no worker sees."""
    sent = kernel.client.execute("", silent=True, user_expressions={"it": expression})
    return kernel.reply_to(sent)["user_expressions"]["it"]["data"]["text/plain"]


def test_a_tape_lives_until_the_first_cell_without_keep(kernel):
    first = kernel.isolated(
        f"""
        import tensorflow as tf
        pid, v = {PID}, tf.Variable(3.0)
        with tf.GradientTape() as tape: y = v * v
        """,
        "keep",
    )
    assert "kept" in first.displays[-1]["text/plain"]
    assert alive(kernel.eval("pid"))
    assert kernel.isolated("float(tape.gradient(y, v))").value == "6.0"
    assert not alive(kernel.eval("pid"))


def test_the_kernel_and_a_kept_worker_see_each_others_changes(kernel):
    kernel.isolated("log = ['worker']; n = 1", "keep")
    kernel.ok("log.append('kernel'); n += 1")
    kernel.isolated("log.append(n)", "keep")
    assert kernel.eval("log") == ["worker", "kernel", 2]


def test_release(kernel):
    pid = pid_of(kernel, "keep")
    assert "Released" in kernel.ok("%tfalloc release").stdout
    assert not alive(pid)
    assert "No worker" in kernel.ok("%tfalloc release").stdout


def test_other_settings_get_a_new_worker_and_the_same_values(kernel):
    kernel.isolated("x = 5", "keep")
    pid = pid_of(kernel, "keep timeout=1h")
    assert pid_of(kernel, "keep") == pid
    assert pid_of(kernel, "keep gpu=none") != pid and not alive(pid)
    assert kernel.isolated("x", "gpu=none").value == "5"


@pytest.mark.core
def test_an_idle_worker_is_released_and_the_next_cell_names_the_losses(kernel):
    kernel.isolated(f"pid, numbers = {PID}, (n for n in range(9))", "keep idle=1s")
    pid = int(in_kernel(kernel, "pid"))
    wait_until(lambda: not alive(pid))
    assert "numbers" in kernel.ok("pass").stderr


def test_an_idle_notebook_resumes_where_it_left_off(kernel):
    kernel.ok("%tfalloc isolate=all idle=1s")
    pid = int(kernel.ok(f"import random\nrandom.seed(1); drawn = [random.random()]\n{PID}").value)
    wait_until(lambda: not alive(pid))
    kernel.ok("drawn.append(random.random())")
    assert kernel.eval("drawn") == [0.13436424411240122, 0.8474337369372327]


def test_the_monitors_signal_releases_without_loss(kernel):
    kernel.ok("%tfalloc isolate=all")
    pid = int(kernel.ok(f"x = [1]\n{PID}").value)
    os.kill(pid, signal.SIGURG)
    wait_until(lambda: not alive(pid))
    assert kernel.eval("x") == [1]


@pytest.mark.parametrize("when", ["in a cell", "while idle"])
def test_a_death_names_what_was_lost(kernel, when):
    kernel.ok("old = 1\n%tfalloc isolate=all")
    pid = int(kernel.ok(f"old = 2; new = 3\n{PID}").value)
    if when == "in a cell":
        text = kernel.fails("__import__('os').abort()").error
    else:
        os.kill(pid, signal.SIGKILL)
        wait_until(lambda: not alive(pid))
        text = kernel.run("pass").text
    assert "Lost with the kept worker: new." in text and "last parked state: old." in text
    assert kernel.eval("(old, 'new' in dir())") == (1, False)


def test_a_background_thread_prints_between_cells(kernel, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    cell = kernel.isolated(
        f"import threading\nthreading.Thread(target=lambda: print(open('{pipe}').read())).start()",
        "keep",
    )
    pipe.write_text("later")
    kernel.read_until(cell, lambda r: "later" in r.stdout)
