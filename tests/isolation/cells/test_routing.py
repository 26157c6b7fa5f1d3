"""Under isolate=all, ordinary cells and requests are routed to a kept worker."""

import os

import pytest

from tests.support.kernels import (
    Result,
)
from tests.support.processes import PID, alive

pytestmark = pytest.mark.core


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
