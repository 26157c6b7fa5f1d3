"""Kept workers, and isolate=all."""

import os
import signal

import pytest

from tests.support.kernels import Result, isolated, wait_until
from tests.support.processes import alive

pytestmark = pytest.mark.core

PID = "__import__('os').getpid()"


def pid_of(kernel, settings=""):
    return int(kernel.isolated(f"print({PID})", settings).stdout)


def in_kernel(kernel, expression):
    """A silent request, such as a variable inspector's, is never sent to the worker."""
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


def test_an_idle_worker_is_released_and_the_next_cell_names_the_losses(kernel):
    kernel.isolated(f"pid, numbers = {PID}, (n for n in range(9))", "keep idle=1s")
    pid = int(in_kernel(kernel, "pid"))
    wait_until(lambda: not alive(pid))
    assert "numbers" in kernel.ok("pass").stderr


def test_every_cell_runs_in_one_worker_until_isolate_is_off(kernel):
    kernel.ok("before = 'kernel'\n%tfalloc isolate=all")
    kernel.ok("import tensorflow as tf\nnumbers = (n for n in range(9)); next(numbers)")
    result = kernel.ok("after = float(tf.constant(2.0) * next(numbers))\nprint(before)\nafter")
    assert (result.stdout, result.value, result.displays) == ("kernel\n", "2.0", [])
    assert kernel.ok("_ + 1").value == "3.0"
    pid = kernel.eval(PID)
    assert pid != kernel.pid
    assert "numbers" in kernel.ok("%tfalloc isolate=off").stderr
    assert not alive(pid)
    assert kernel.eval(f"({PID}, after)") == (kernel.pid, 2.0)
    assert not kernel.eval("'tensorflow' in __import__('sys').modules")


def test_the_rest_of_the_cell_that_says_isolate_all_is_isolated(kernel):
    for _ in range(2):  # The second time, as when a notebook is run again.
        result = kernel.ok(f"%load_ext tfalloc_magic\n%tfalloc isolate=all\nx = 1\n{PID}")
        assert int(result.value) != kernel.pid


def test_a_routed_cell_looks_like_an_ordinary_one_to_libraries(kernel):
    probe = """
        import logging, numpy as np, pandas as pd, rich.console, tensorflow as tf
        print(np.array([1 / 3]), pd.get_option("display.max_columns"), rich.console._is_jupyter())
        tf.get_logger().info("to stdout")
    """
    kernel.ok("%tfalloc isolate=all")
    kernel.ok("import numpy as np; np.set_printoptions(precision=2)")
    result = kernel.ok(probe)
    kernel.ok("np.set_printoptions(precision=8)")
    assert result.stdout == "[0.33] 20 True\nINFO:tensorflow:to stdout\n"


def test_autoreload_works_under_isolate_all(kernel, tmp_path):
    module = tmp_path / "edited.py"
    module.write_text("def answer(): return 1")
    kernel.ok(
        f"import sys; sys.path.append({str(tmp_path)!r})\n%load_ext autoreload\n%autoreload 2"
    )
    kernel.ok("%tfalloc isolate=all")
    try:
        assert kernel.ok("import edited; edited.answer()").value == "1"
        module.write_text("def answer(): return 22")
        os.utime(module, (0, module.stat().st_mtime + 5))
        assert kernel.ok("edited.answer()").value == "22"
    finally:
        kernel.ok("%autoreload 0")


def test_earlier_results_under_isolate_all(kernel):
    kernel.ok("10")
    kernel.ok("%tfalloc isolate=all")
    assert kernel.ok("_ + 1").value == "11"
    count = kernel.ok("_ + 1").reply["execution_count"]
    assert kernel.ok(f"_, __, _{count}, Out[{count}]").value == "(12, 11, 12, 12)"
    kernel.ok("_ = 'mine'")
    assert kernel.ok("_").value == "'mine'"
    kernel.ok("%tfalloc release")
    assert "lasts only as long as its worker" in kernel.fails("_ + 1").error


def test_an_error_under_isolate_all(kernel):
    kernel.ok("%tfalloc isolate=all")
    result = kernel.fails("x = 1\n1 / 0")
    assert len(result.of("error")) == 1 and "> 2 1 / 0" in result.error
    assert "SyntaxError" in kernel.fails("x = = 1").error
    assert kernel.eval("x") == 1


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


def test_completion_and_help_come_from_the_worker(kernel):
    kernel.ok("%tfalloc isolate=all")
    kernel.ok("def only_in_the_worker():\n    'Its own words.'")
    matches = kernel.reply_to(kernel.client.complete("only_in_"))["matches"]
    assert matches == ["only_in_the_worker"]
    found = kernel.reply_to(kernel.client.inspect("only_in_the_worker"))
    assert "Its own words." in found["data"]["text/plain"]
    assert (
        "Its own words."
        in kernel.ok("only_in_the_worker?").reply["payload"][0]["data"]["text/plain"]
    )


def test_a_widget_answers_the_browser_while_the_worker_lives(kernel):
    kernel.ok("%tfalloc isolate=all")
    kernel.ok("""
        import ipywidgets
        slider = ipywidgets.IntSlider()
        slider.observe(lambda change: print("moved to", change["new"]), "value")
    """)
    update = {"method": "update", "state": {"value": 7}, "buffer_paths": []}
    content = {"comm_id": kernel.eval("slider.model_id"), "data": update}
    message = kernel.client.session.msg("comm_msg", content)
    kernel.client.shell_channel.send(message)
    kernel.read_until(Result(message["msg_id"]), lambda r: r.stdout == "moved to 7\n")
    assert kernel.eval("slider.value") == 7


def test_a_setting_can_name_a_variable_of_the_worker(kernel):
    kernel.ok("%tfalloc isolate=all")
    kernel.ok("minutes = 7")
    kernel.ok("%tfalloc idle={minutes * 60}")
    assert "idle=7m" in kernel.ok("%tfalloc").stdout


def test_our_magic_in_the_middle_of_a_routed_cell(kernel):
    kernel.ok("%tfalloc isolate=all")
    kernel.ok("x = 1\n%tfalloc isolate=off")
    assert kernel.eval(f"({PID}, x)") == (kernel.pid, 1)


def test_a_background_thread_prints_between_cells(kernel):
    cell = kernel.start(
        isolated("import threading\nthreading.Timer(0.5, print, ['later']).start()", "keep")
    )
    kernel.read_until(cell, lambda r: "later" in r.stdout)
    assert kernel.reply_to(cell.msg_id)["status"] == "ok"
