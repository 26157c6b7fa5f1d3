"""A worker's widgets in a real JupyterLab."""

import pytest
from playwright.sync_api import expect

from tests.support.browser import Tab, chromium
from tests.support.jupyter import Server
from tests.support.kernels import CPU_ONLY, WITHOUT_TENSORFLOW


@pytest.fixture
def server(tmp_path):
    server = Server(tmp_path, CPU_ONLY | WITHOUT_TENSORFLOW)
    yield server
    server.stop()


def test_widgets_work_and_survive_a_reload(server):
    server.write_notebook(
        "a.ipynb",
        "%load_ext tfalloc_magic",
        "%%tf_isolated\nfrom tqdm.auto import trange\nfor _ in trange(7): pass",
        "%tfalloc isolate=all",
        "import ipywidgets\n@ipywidgets.interact(word='ab')\ndef f(word): print(word.upper() * 2)",
    )
    with chromium() as browser:
        tab = Tab(browser, server)
        tab.open("a.ipynb")
        tab.run_all()
        outputs = tab.page.locator(".jp-Notebook")
        expect(outputs).to_contain_text("ABAB")
        tab.page.locator(".widget-text input").fill("cd")
        expect(tab.page.locator(".widget-output")).to_have_text("CDCD")
        tab.command("docmanager:save")
        tab.reload()
        expect(tab.page.locator(".widget-hbox")).to_contain_text("7/7")
        expect(tab.page.locator(".widget-text input")).to_have_value("cd")
        tab.page.locator(".widget-text input").fill("ef")
        expect(tab.page.locator(".widget-output")).to_have_text("EFEF")
