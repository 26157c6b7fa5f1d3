"""The magics in a real notebook: the widget, and real workers with TensorFlow."""

import re

import pytest
from playwright.sync_api import expect

from tests.gpusim.driver import holder
from tests.support.kernels import isolated, wait_until

LOAD = "%load_ext tfalloc_magic"
ALLOCATE = """
import tensorflow as tf
tf.raw_ops.Empty(shape=[1 << 30], dtype=tf.uint8, init=False)
"""


def test_the_widget_moves_during_a_busy_cell_and_is_saved_as_a_still(lab, machine, server):
    server.write_notebook("live.ipynb", LOAD, "%tfalloc monitor", "import time; time.sleep(300)")
    lab.open("live.ipynb")
    lab.run_all()
    live, still = lab.page.locator(".tfm-live"), lab.page.locator(".tfm-still")
    expect(live).to_contain_text("0 MiB of 24 GiB")
    expect(still).to_be_attached()
    expect(still).to_be_hidden()
    with holder(machine, 5644, 1, env={"JPY_SESSION_NAME": "<img src=x>.ipynb"}):
        expect(live).to_contain_text("6 GiB of 24 GiB")
        expect(live.get_by_role("row").last).to_contain_text("<img src=x>.ipynb")
        bar = live.get_by_role("img", name="GPU 1")
        part = bar.locator("span").bounding_box()["width"] / bar.bounding_box()["width"]
        assert part == pytest.approx(0.25, abs=0.01)
    expect(live).to_contain_text("0 MiB of 24 GiB")
    expect(lab.page.locator(".jp-InputPrompt").last).to_have_text("[*]:")

    lab.command("docmanager:save")
    lab.close_documents()
    server.close_notebooks()
    lab.open("live.ipynb")
    expect(still).to_be_visible()
    expect(still).to_contain_text(re.compile("Second.*0 MiB of 24 GiB.*As of"))
    expect(lab.page.get_by_text(re.compile("Error displaying|Loading widget"))).to_be_hidden()


def test_clearing_the_output_halts_the_widget(lab, server):
    kernel = server.notebook("cleared.ipynb", LOAD, "%tfalloc monitor")
    lab.open("cleared.ipynb")
    lab.run_all()
    expect(lab.page.locator(".tfm-live")).to_contain_text("of 24 GiB")
    threads = "[thread.name for thread in __import__('threading').enumerate()]"
    assert "tfalloc-monitor" in kernel.eval(threads)
    lab.command("notebook:clear-all-cell-outputs")
    wait_until(lambda: "tfalloc-monitor" not in kernel.eval(threads))


def test_a_worker_is_stopped_and_a_kept_one_released(lab, machine, server):
    kernel = server.notebook("train.ipynb")
    kernel.ok(LOAD)
    owner = lab.owner("train.ipynb")

    busy = kernel.start(isolated(ALLOCATE + "import time; time.sleep(300)", "gpu=1 mem=4GB"))
    (used,) = wait_until(lambda: [mib for mib in machine.usage(1).values() if mib > 1024], 120)
    expect(owner).to_contain_text(re.compile(rf"Worker, cell \d+{used / 1024:.1f} / 4 GiB"))
    expect(owner.get_by_text("idle")).to_be_hidden()
    owner.get_by_role("button", name="Stop worker").click()
    lab.dialog.get_by_role("button", name="Stop").click()
    assert "SIGTERM" in kernel.finish(busy).error
    assert machine.usage(1) == {}

    kernel.isolated(ALLOCATE + "answer = 42", "gpu=1 mem=4GB keep")
    expect(owner).to_contain_text(re.compile(r"Kept worker.*idle.*Release in [45]:\d\d"))
    owner.get_by_role("button", name="Release now").click()
    expect(owner).to_have_count(0)
    assert machine.usage(1) == {}
    assert kernel.eval("answer") == 42
