import re
import subprocess
import sys

import pytest

from tests.gpusim.driver import Driver, hold, holder
from tests.support.kernels import WITHOUT_TENSORFLOW, Kernel, environment, wait_until

WIDGET = "application/vnd.jupyter.widget-view+json"
THREADS = "sum(t.name == 'tfalloc-monitor' for t in __import__('threading').enumerate())"
WIDGETS = "len(__import__('ipywidgets').widgets.widget._instances)"


@pytest.fixture(scope="module")
def machine(new_machine):
    return new_machine()


@pytest.fixture(scope="module")
def kernel(machine, tmp_path_factory):
    env = {**machine.env, **WITHOUT_TENSORFLOW, "JPY_SESSION_NAME": "/notebooks/mine.ipynb"}
    kernel = Kernel(tmp_path_factory.mktemp("notebook"), env=env)
    kernel.ok(hold(1548))
    kernel.ok("from tfalloc_magic.notebook import widget; widget._REFRESH_SECONDS = 0.1")
    yield kernel
    kernel.close()


def next_update(kernel):
    """Returns the next HTML that any widget is sent."""
    while True:
        message = kernel.client.get_iopub_msg(timeout=60)
        if message["msg_type"] == "comm_msg" and (
            value := message["content"]["data"].get("state", {}).get("value")
        ):
            return value


def await_update(kernel, text):
    while text not in (value := next_update(kernel)):
        pass
    return value


def report_views(kernel, shown, count):
    """Tells the kernel how many views of the widget are on show, as a browser does."""
    data = {"method": "update", "state": {"_view_count": count}, "buffer_paths": []}
    content = {"comm_id": shown.of("display_data")[0]["data"][WIDGET]["model_id"], "data": data}
    kernel.client.shell_channel.send(kernel.client.session.msg("comm_msg", content))


@pytest.mark.core
def test_it_picks_out_this_notebook_and_leaves_a_static_view(machine, kernel):
    with holder(machine, 100, env={"JPY_SESSION_NAME": "other.ipynb"}):
        shown = kernel.ok("%tfalloc monitor")
    live, static = (content["data"] for content in shown.of("display_data"))
    assert WIDGET in live
    assert static["text/html"].count("this notebook") == 1
    assert 'mine.ipynb <span class="tfm-tag">this notebook' in static["text/html"]
    assert "other.ipynb" in static["text/plain"]
    assert "2.6 GiB of 16 GiB" in static["text/plain"]


@pytest.mark.core
def test_it_stays_live_while_a_cell_runs(machine, kernel):
    kernel.ok("%tfalloc monitor")
    busy = kernel.start("print(flush=True); __import__('time').sleep(300)")
    kernel.read_until(busy, lambda result: result.stdout)
    with holder(machine, 2572, 1):
        await_update(kernel, "3 GiB of 24 GiB")
    await_update(kernel, "0 MiB of 24 GiB")
    kernel.interrupt()
    assert "KeyboardInterrupt" in kernel.finish(busy).error


def test_it_sends_only_what_changed(machine, kernel):
    kernel.ok("%tfalloc monitor")
    driver = Driver(machine)
    driver.fail("nvmlDeviceGetTemperature", card=1)
    sent = [next_update(kernel)]
    while "not supported" not in sent[-1]:
        sent.append(next_update(kernel))
    driver.recover()
    # The table changes by itself once a minute, with the kernel's age.
    heading, notice = [value for value in sent if not re.search("<table>|tfm-time", value)]
    assert "GPU 1" in heading
    assert "temperature n/a" in heading
    assert "GPU 1: temperature n/a: not supported" in notice


def test_it_follows_an_outage_and_the_recovery(machine, kernel):
    kernel.ok("%tfalloc monitor")
    before = kernel.eval(WIDGETS)
    driver = Driver(machine)
    driver.unload()
    await_update(kernel, "not loaded")
    driver.recover()
    await_update(kernel, "2 GiB of 16 GiB")
    wait_until(lambda: kernel.eval(WIDGETS) == before)


def test_a_rerun_leaves_one_thread_and_no_old_widgets(kernel):
    kernel.ok("%tfalloc monitor")
    before = kernel.eval(WIDGETS)
    for _ in range(5):
        kernel.ok("%tfalloc monitor")
    assert kernel.eval(WIDGETS) == before
    wait_until(lambda: kernel.eval(THREADS) == 1)


def test_it_halts_while_no_view_is_shown(kernel):
    shown = kernel.ok("%tfalloc monitor")
    for views in (1, 0, 1):
        report_views(kernel, shown, views)
        wait_until(lambda views=views: kernel.eval(THREADS) == views)


def test_it_halts_when_the_page_has_closed_without_a_word(kernel):
    kernel.ok("from tfalloc_magic.notebook import widget; widget._CALL_SECONDS = 0")
    try:
        report_views(kernel, kernel.ok("%tfalloc monitor"), 1)
        wait_until(lambda: kernel.eval(THREADS) == 0)
    finally:
        kernel.ok("widget._CALL_SECONDS = 15")


def test_it_pauses_in_a_forgotten_notebook_until_the_next_cell(kernel):
    kernel.ok("%tfalloc monitor\nwidget._UNATTENDED_SECONDS = 0")
    try:
        assert "Run any cell" in await_update(kernel, "tfm-paused")
    finally:
        kernel.ok("widget._UNATTENDED_SECONDS = 3600")
    wait_until(lambda: kernel.eval(THREADS) == 1)


def test_without_a_count_of_views_it_says_so_and_stays_live(machine, kernel):
    kernel.ok(
        "from tfalloc_magic.system import ipython_compat as c; c.VIEW_COUNT.name = '_renamed'"
    )
    try:
        assert "keeps refreshing after its output is cleared" in kernel.ok("%tfalloc monitor").text
        with holder(machine, 2572, 1):
            await_update(kernel, "3 GiB of 24 GiB")
    finally:
        kernel.ok("c.VIEW_COUNT.name = '_view_count'")


def test_it_stops_when_closed_and_can_be_shown_again(kernel):
    kernel.ok("%tfalloc monitor")
    kernel.ok("__import__('ipywidgets').Widget.close_all()")
    wait_until(lambda: kernel.eval(THREADS) == 0)
    kernel.ok("%tfalloc monitor")
    assert kernel.eval(THREADS) == 1


def test_a_terminal_gets_a_static_view_and_advice(machine, tmp_path):
    shown = subprocess.check_output(
        [sys.executable, "-m", "IPython", "--ext=tfalloc_magic", "-c", "%tfalloc monitor"],
        env=environment({**machine.env, **WITHOUT_TENSORFLOW, "IPYTHONDIR": tmp_path}),
        text=True,
    )
    assert "of 24 GiB" in shown
    assert "tfalloc status --watch" in shown
