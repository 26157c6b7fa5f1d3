"""The sidebar and the status bar, in JupyterLab and Notebook 7."""

import contextlib
import re

import pytest
from playwright.sync_api import TimeoutError as PlaywrightTimeoutError
from playwright.sync_api import expect

from tests.gpusim.driver import hold, holder, uuid
from tests.labextension.cells import LOAD, OVERFLOWING, is_snapshot
from tests.support.browser import Tab
from tests.support.kernels import isolated, wait_until
from tests.suspension.notebooks import READ, STATE, taking

ALLOCATE = """
import tensorflow as tf
tf.raw_ops.Empty(shape=[1 << 30], dtype=tf.uint8, init=False)
"""
COUNT_REQUESTS = """() => {
    const settings = jupyterapp.serviceManager.serverSettings;
    const fetch = window.uncountedFetch ??= settings.fetch;
    window.snapshotRequests = 0;
    settings.fetch = request => {
        window.snapshotRequests += request.url.includes('/tfalloc/snapshot');
        return fetch(request);
    };
}"""
HOSTILE = "<img src=x onerror=document.title='run'>.ipynb"


@pytest.mark.core
def test_two_notebooks_are_found_by_name_and_a_click_opens_one(lab, server):
    first, second = server.notebook("work/first.ipynb"), server.notebook("second.ipynb")
    first.ok(hold(3596))
    second.ok(hold(1036, 1))
    expect(lab.owner("first.ipynb").locator(".tfa-total")).to_have_text("4 GiB")
    expect(lab.owner("second.ipynb").locator(".tfa-total")).to_have_text("1.5 GiB")
    expect(lab.owner("second.ipynb")).to_contain_text(f"GPU 1 · pid {second.pid}")
    gpu = lab.sidebar.get_by_role("listitem", name="GPU 0")
    expect(gpu).to_contain_text(re.compile("First.*4 GiB.*of 16 GiB.*12 GiB free.*load 50%"))
    expect(gpu.locator(".tfa-area")).to_have_attribute("d", re.compile(r"L[\d.]+,75\.0"))

    lab.sidebar.get_by_title("Open work/first.ipynb").click()
    expect(lab.status).to_have_text("GPU: 4 GiB")
    expect(lab.owner("first.ipynb")).to_have_attribute("aria-current", "true")
    lab.sidebar.get_by_title("Open second.ipynb").click()
    expect(lab.status).to_have_text("GPU: 1.5 GiB")


def test_an_idle_holder_is_marked_and_a_busy_kernel_is_shut_down_by_keyboard(lab, machine, server):
    kernel = server.notebook("hog.ipynb")
    kernel.ok(hold(1000))
    expect(lab.owner("hog.ipynb").get_by_text("idle")).to_be_visible()
    kernel.start("import time; time.sleep(300)")
    expect(lab.owner("hog.ipynb").get_by_text("idle")).to_be_hidden()

    lab.sidebar.get_by_title("Open hog.ipynb").focus()
    expect(lab.sidebar.get_by_role("button", name="Suspend")).to_have_count(0)
    lab.page.keyboard.press("Tab")
    button = lab.sidebar.get_by_role("button", name="Shut down the kernel of hog.ipynb")
    with lab.page.expect_response(is_snapshot):  # A refresh must not take the focus away.
        expect(button).to_be_focused()
    lab.page.keyboard.press("Enter")
    lab.dialog.get_by_role("button", name="Cancel").click()
    expect(lab.dialog).to_be_hidden()
    assert kernel.pid in machine.usage(0)

    button.press("Enter")
    lab.dialog.get_by_role("button", name="Shut Down").press("Enter")
    expect(lab.owner("hog.ipynb")).to_have_count(0)
    assert machine.usage(0) == {}


def test_a_kernel_without_the_extension_is_suspended_or_told_why_not(lab, machine, server, driver):
    kernel = server.notebook("away.ipynb")
    kernel.ok(taking(1548))
    lab.open("away.ipynb")
    owner = lab.owner("away.ipynb")
    button = owner.get_by_role("button", name="Suspend away.ipynb")
    driver.refuse("Lock")
    button.click()
    expect(owner.get_by_role("alert")).to_contain_text("not suspended: the driver's Lock failed")
    owner.get_by_role("button", name="Dismiss").click()
    expect(owner.get_by_role("alert")).to_have_count(0)
    driver.recover()

    with driver.pause("Checkpoint"):
        button.press("Enter")
        expect(owner.get_by_role("status")).to_have_text("Suspending…")
        expect(button).to_be_disabled()
        expect(owner).to_be_focused()
    expect(owner.get_by_role("status")).to_contain_text("2 GiB has left the GPU")
    expect(owner).to_contain_text(re.compile(r"suspended.*iB of host memory, needs 2.1 GiB to res"))
    expect(lab.status).to_have_text("GPU: suspended")
    expect(button).to_have_count(0)
    assert (machine.usage(0), lab.sidebar.evaluate(OVERFLOWING)) == ({}, [])

    assert kernel.eval(READ) == STATE
    expect(lab.status).to_have_text("GPU: 2 GiB")
    expect(button).to_be_visible()


def test_others_have_no_buttons(lab, machine, driver):
    driver.others(1, {2**22 + 1: 2048, 0: 700})
    with holder(machine, 100, env={"JPY_SESSION_NAME": "/elsewhere/theirs.ipynb"}):
        expect(lab.owner("theirs.ipynb")).to_contain_text("600 MiB")
        expect(lab.owner("Unknown owner")).to_contain_text("2 GiB")
        expect(lab.owner("Unattributed")).to_contain_text("700 MiB")
        expect(lab.sidebar.get_by_role("button")).to_have_count(0)


def test_a_crowded_sidebar_holds_at_250_px_in_both_themes_and_names_stay_text(lab, server):
    kernel = server.notebook(f"a_folder_with_a_long_name/{HOSTILE}")
    kernel.ok(hold(11800))
    kernel.ok(f"""
        import os
        from tfalloc_magic.gpus.registry import Posting, Reservation
        posted = [
            Posting(Reservation(os.getpid(), {uuid(0)!r}, 15800 << 20)),
            Posting(Reservation(os.getpid(), {uuid(1)!r}, 2 << 30)),
            Posting(Reservation(os.getpid(), {uuid(1)!r}, 23000 << 20, "waiting")),
        ]
    """)
    owner = lab.owner(HOSTILE)
    for text in ("12 / 15.4 GiB", "2 GiB reserved", "waiting for 22.5 GiB"):
        expect(owner).to_contain_text(text)
    assert lab.sidebar.bounding_box()["width"] == 250
    assert lab.sidebar.evaluate(OVERFLOWING) == []
    owner.get_by_role("button", name="Shut down").click()
    expect(lab.dialog).to_contain_text(HOSTILE)
    expect(lab.page.locator("img[src=x]")).to_have_count(0)
    lab.dialog.get_by_role("button", name="Cancel").click()

    expect(lab.sidebar).to_have_css("background-color", "rgb(255, 255, 255)")
    lab.command("apputils:change-theme", theme="JupyterLab Dark")
    expect(lab.sidebar).to_have_css("background-color", "rgb(33, 33, 33)")
    expect(lab.sidebar).to_have_css("color", re.compile(r"rgba?\(255, 255, 255"))


def test_faults_of_the_driver_are_explained_and_end(lab, server, driver):
    server.notebook("cpu.ipynb")
    lab.open("cpu.ipynb")
    expect(lab.status).to_have_text("GPU: 0 MiB")
    driver.others(1, {2**22 + 1: 2048})
    expect(lab.status).to_have_text("GPU: n/a")
    driver.recover()
    expect(lab.status).to_have_text("GPU: 0 MiB")
    driver.lose(0)
    expect(lab.status).to_have_text("GPU: n/a")
    driver.fail("nvmlDeviceGetUtilization", card=1)
    expect(lab.sidebar.get_by_role("listitem", name="GPU 0")).to_contain_text("the GPU is lost")
    expect(lab.sidebar.get_by_role("listitem", name="GPU 1")).to_contain_text("load n/a")
    expect(lab.sidebar).to_contain_text("GPU 1: load n/a: not supported by this GPU")
    driver.unload()
    expect(lab.sidebar).to_contain_text("The NVIDIA driver is not loaded")
    expect(lab.owner("cpu.ipynb").locator(".tfa-total")).to_have_text(re.compile(r"[1-9]\d+ MiB"))
    expect(lab.status).to_contain_text("Host: ")
    driver.recover()
    expect(lab.sidebar.get_by_role("listitem", name="GPU 0")).to_contain_text("of 16 GiB")


def test_a_worker_is_stopped_and_a_kept_one_suspended_and_released(lab, machine, server):
    kernel = server.notebook("train.ipynb")
    kernel.ok(LOAD)
    owner = lab.owner("train.ipynb")

    busy = kernel.start(isolated(ALLOCATE + "import time; time.sleep(300)", "gpu=1 mem=4GB"))
    (used,) = wait_until(lambda: [mib for mib in machine.usage(1).values() if mib > 1024], 120)
    expect(owner).to_contain_text(re.compile(rf"Worker, cell \d+{used / 1024:.1f} / 4 GiB"))
    expect(owner.get_by_text("idle")).to_be_hidden()
    owner.get_by_role("button", name="Stop worker").click()
    lab.dialog.get_by_role("button", name="Stop").click()
    assert "stopped from the GPU sidebar, with SIGTERM" in kernel.finish(busy).error
    assert machine.usage(1) == {}

    kernel.isolated(ALLOCATE + "answer = 42", "gpu=1 mem=4GB keep")
    expect(owner).to_contain_text(re.compile(r"Kept worker.*idle.*Release in [45]:\d\d"))
    owner.get_by_role("button", name="Suspend").click()
    expect(owner).to_contain_text(re.compile(r"Kept workersuspended.*needs 4 GiB to resume"))
    assert machine.usage(1) == {}
    owner.get_by_role("button", name="Release now").click()
    expect(owner).to_have_count(0)
    assert machine.usage(1) == {}
    assert kernel.eval("answer") == 42


def test_a_server_of_an_older_release_is_named_as_the_problem(lab, server):
    older = {name: value for name, value in server.snapshot().items() if name != "view"}
    url = re.compile("/tfalloc/snapshot")
    lab.page.route(url, lambda route: route.fulfill(json=older))
    try:
        expect(lab.sidebar.get_by_role("alert")).to_contain_text("Restart Jupyter")
    finally:
        lab.page.unroute(url)


def test_polling_follows_the_setting_and_stops_when_no_one_looks(lab, server):
    def requests_in(seconds):
        """Runs the page's clock forward, and returns how often the page asked for a snapshot."""
        lab.page.evaluate(COUNT_REQUESTS)
        for _ in range(seconds):
            lab.page.clock.run_for(1000)
        return lab.page.evaluate("snapshotRequests")

    lab.page.clock.install()
    wait_until(lambda: requests_in(1))
    lab.page.evaluate("jupyterapp.shell.activateById('filebrowser')")
    expect(lab.sidebar).to_be_hidden()
    assert requests_in(5) == 0

    setting = "lab/api/settings/tfalloc-magic:plugin"
    assert server.request("PUT", setting, {"raw": '{"refreshSeconds": 0}'})[0] == 400
    assert server.request("PUT", setting, {"raw": '{"refreshSeconds": 60}'})[0] == 204
    lab.command("launcher:create")  # The palette gives the focus back to what had it.
    lab.command("apputils:activate-command-palette")
    lab.page.keyboard.type("Show GPU Monitor")
    expect(lab.page.locator(".lm-CommandPalette-item.lm-mod-active")).to_contain_text("GPU Monitor")
    lab.page.keyboard.press("Enter")
    expect(lab.sidebar).to_be_focused()
    wait_until(
        lambda: (
            lab.page.wait_for_timeout(100)
            or "'current': 'tfalloc-sidebar'" in str(server.request("GET", "lab/api/workspaces"))
        )
    )
    lab.reload()
    expect(lab.sidebar).to_contain_text("of 16 GiB")  # The layout is restored.
    assert requests_in(5) == 0
    server.request("PUT", setting, {"raw": "{}"})
    lab.reload()


def test_it_works_in_notebook_7(browser, machine, server):
    server.notebook("seven.ipynb").ok(hold(1548))
    tab = Tab(browser, server, "notebooks/seven.ipynb")

    def show_from_the_menu():
        """Notebook rebuilds its menus after it has started, which closes an open one."""
        with contextlib.suppress(PlaywrightTimeoutError):
            tab.page.keyboard.press("Escape")
            tab.page.get_by_role("menuitem", name="View").click(timeout=3000)
            tab.page.locator(".lm-Menu").get_by_text("Show GPU Monitor").click(timeout=3000)
        return tab.sidebar.is_visible()

    wait_until(show_from_the_menu)
    expect(tab.owner("seven.ipynb").locator(".tfa-total")).to_have_text("2 GiB")
    with holder(machine, 100, env={"JPY_SESSION_NAME": "later.ipynb"}):
        expect(tab.owner("later.ipynb")).to_be_visible()
    tab.close()
    server.close_notebooks()


def test_it_recovers_after_a_server_outage(lab, machine, server):
    server.stop()
    expect(lab.sidebar.locator(".tfa-problem")).to_contain_text("not answering")
    server.start()
    with holder(machine, 100, env={"JPY_SESSION_NAME": "after.ipynb"}):
        expect(lab.sidebar.locator(".tfa-owner", has_text="after.ipynb")).to_be_visible()
    expect(lab.sidebar.locator(".tfa-problem")).to_have_count(0)
