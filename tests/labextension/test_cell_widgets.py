"""The live widget, and a worker's own widgets, in JupyterLab."""

import re

import nbformat
import pytest
from playwright.sync_api import expect

from tests.gpusim.driver import hold, holder
from tests.labextension.cells import LOAD_WITHOUT_TENSORFLOW
from tests.support.kernels import wait_until

IS_LIVE = "any(t.name == 'tfalloc-monitor' for t in __import__('threading').enumerate())"
ICONS = """root => [root, ...root.querySelectorAll('.jupyter-widgets-disconnected')]
    .filter(e => getComputedStyle(e, '::before').display !== 'none').length"""


def test_a_workers_widgets_work_and_survive_a_reload(lab, server):
    server.write_notebook(
        "a.ipynb",
        LOAD_WITHOUT_TENSORFLOW,
        "%%tf_isolated\nfrom tqdm.auto import trange\nfor _ in trange(7): pass",
        "%tfalloc isolate=all",
        "import ipywidgets\n@ipywidgets.interact(word='ab')\ndef f(word): print(word.upper() * 2)",
    )
    lab.open("a.ipynb")
    lab.run_all()
    expect(lab.page.locator(".jp-Notebook")).to_contain_text("ABAB")
    lab.page.locator(".widget-text input").fill("cd")
    expect(lab.page.locator(".widget-output")).to_have_text("CDCD")
    lab.command("docmanager:save")
    lab.reload()
    lab.open("a.ipynb")
    expect(lab.page.locator(".widget-hbox")).to_contain_text("7/7")
    expect(lab.page.locator(".widget-text input")).to_have_value("cd")
    lab.page.locator(".widget-text input").fill("ef")
    expect(lab.page.locator(".widget-output")).to_have_text("EFEF")


def test_the_monitor_moves_during_a_busy_cell_and_is_saved_as_a_static_view(lab, machine, server):
    busy = "import time; time.sleep(300)"
    server.write_notebook("live.ipynb", LOAD_WITHOUT_TENSORFLOW, "%tfalloc monitor", busy)
    lab.open("live.ipynb")
    lab.run_all()
    live, static = lab.page.locator(".tfm-widget"), lab.page.locator(".tfm-static")
    expect(live).to_contain_text("0 MiB of 24 GiB")
    expect(static).to_be_attached()
    expect(static).to_be_hidden()
    with holder(machine, 5644, 1, env={"JPY_SESSION_NAME": "<img src=x>.ipynb"}):
        expect(live).to_contain_text(re.compile("Second\ufffd.*6 GiB of 24 GiB, room for 18 GiB"))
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
    expect(static).to_be_visible()
    expect(static).to_contain_text(re.compile("Second.*0 MiB of 24 GiB.*As of"))
    expect(lab.page.get_by_text(re.compile("Error displaying|Loading widget"))).to_be_hidden()


def test_a_reload_restarts_no_idle_time_and_the_monitor_is_never_falsely_live(lab, server):
    def idle_since():
        return server.snapshot()["cards"][0]["processes"][0]["idle_since"]

    kernel = server.notebook("old.ipynb", LOAD_WITHOUT_TENSORFLOW, hold(1036), "%tfalloc monitor")
    lab.open("old.ipynb")
    lab.run_all()
    live = lab.page.locator(".tfm-widget")
    fresh, old = live.locator(".tfm-fresh"), live.get_by_text("Not live.")
    expect(fresh).to_be_visible()
    lab.command("docmanager:save")
    since = wait_until(idle_since)
    lab.reload()
    lab.open("old.ipynb")
    expect(fresh).to_be_visible()
    assert wait_until(idle_since) == since

    lab.command("notebook:clear-all-cell-outputs")  # The page from before is still counted.
    wait_until(lambda: not kernel.eval(IS_LIVE))
    lab.run_all()
    expect(fresh).to_be_visible()
    lab.command("docmanager:save")
    with kernel.stopped():  # As when the connection is lost: nothing tells the page.
        expect(old).to_be_visible()
    expect(old).to_be_hidden()
    lab.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
    expect(old).to_be_visible()
    expect(fresh).to_be_hidden()
    expect(live).to_contain_text(re.compile(r"Last updated \d{4}-\d\d-\d\d \d\d:.*old.ipynb"))
    assert live.evaluate(ICONS) == 0

    lab.close_documents()
    saved = nbformat.read(server.root / "old.ipynb", 4)
    saved.cells.append(nbformat.v4.new_markdown_cell("Changed, so that it is not trusted."))
    nbformat.write(saved, server.root / "old.ipynb")
    lab.open("old.ipynb")
    notebook = lab.page.locator(".jp-Notebook")
    expect(notebook).to_contain_text(re.compile("GPU 0 First.*of 16 GiB.*old.ipynb.*As of"))
    assert notebook.locator(".jp-OutputArea style").count() == 0
    expect(notebook).not_to_contain_text(re.compile("VBox|tfm"))
