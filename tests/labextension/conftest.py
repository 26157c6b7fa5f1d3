import pytest

from tests.gpusim.driver import CAN_SUSPEND, Driver
from tests.support.browser import Tab, chromium
from tests.support.jupyter import BUNDLE, Server
from tests.support.kernels import ROOT
from tests.support.needs import need


@pytest.fixture(scope="package")
def browser():
    built = BUNDLE / "package.json"
    sources = (ROOT / "labextension" / folder for folder in ("schema", "src", "style"))
    edited = max(path.stat().st_mtime for folder in sources for path in folder.iterdir())
    advice = "the sidebar's bundle is missing or stale: run `pip install -e .`"
    need(built.exists() and built.stat().st_mtime >= edited, advice)
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="package")
def machine(new_machine):
    # The second name is not UTF-8, as driver 555 gives it under WSL.
    return new_machine("16384:First,24576:Second\udcf8\udc95", **CAN_SUSPEND)


@pytest.fixture(scope="package")
def server(machine, tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("server"), machine.env)
    yield server
    server.stop()


@pytest.fixture(scope="package")
def shared_lab(browser, server):
    return Tab(browser, server)


@pytest.fixture
def lab(shared_lab, server):
    """Yields JupyterLab with the sidebar open and no notebook. All tests share one tab."""
    shared_lab.show_sidebar()
    yield shared_lab
    shared_lab.page.keyboard.press("Escape")  # A failure may have left a dialog open.
    shared_lab.close_documents()
    server.close_notebooks()


@pytest.fixture
def driver(machine):
    yield Driver(machine)
    Driver(machine).recover()
