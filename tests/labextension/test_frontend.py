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
def empty(mib): return tf.raw_ops.Empty(shape=[mib << 20], dtype=tf.uint8, init=False)
"""
NO_TRIMS = "from tfalloc_magic.shares import upkeep; upkeep._QUIET_LOOKS = 10**6\n"
COUNT_REQUESTS = """() => {
    const settings = jupyterapp.serviceManager.serverSettings;
    const fetch = window.uncountedFetch ??= settings.fetch;
    window.snapshotRequests = [];
    settings.fetch = request => {
        const answer = fetch(request);
        if (request.url.includes('/tfalloc/snapshot')) window.snapshotRequests.push(answer);
        return answer;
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
    expect(lab.unfold(lab.owner("second.ipynb"))).to_contain_text(f"GPU 1 · pid {second.pid}")
    gpu = lab.sidebar.get_by_role("listitem", name="GPU 0")
    expect(gpu).to_have_text("GPU 012 GiB")
    expect(lab.unfold(gpu)).to_contain_text(re.compile("First.*4 GiB of 16 GiB.*load 50%"))
    expect(gpu.locator(".tfa-area")).to_have_attribute("d", re.compile(r"L[\d.]+,75\.0"))

    lab.sidebar.get_by_title("Open work/first.ipynb").click()
    expect(lab.status).to_have_text("GPU: 4 GiB")
    expect(lab.owner("first.ipynb")).to_have_attribute("aria-current", "true")
    lab.sidebar.get_by_title("Open second.ipynb").click()
    expect(lab.status).to_have_text("GPU: 1.5 GiB")


def test_nobody_is_idle_just_after_a_cell_and_the_keyboard_shuts_down(lab, machine, server):
    kernel = server.notebook("hog.ipynb")
    kernel.ok(hold(1000))
    wait_until(lambda: any(p["idle_since"] for p in server.snapshot()["cards"][0]["processes"]))
    with lab.page.expect_response(is_snapshot):
        summary = lab.owner("hog.ipynb").locator("summary")
    expect(summary).to_have_text("hog.ipynb1.5 GiBrunningGPU 0")
    summary.press("Enter")
    expect(lab.owner("hog.ipynb").locator(".tfa-button")).to_have_text(["Suspend", "Shut Down"])
    kernel.start("import time; time.sleep(300)")

    expect(lab.sidebar.get_by_role("button", name="Suspend")).to_have_count(0)
    lab.sidebar.get_by_title("Open hog.ipynb").press("Tab")
    button = lab.sidebar.get_by_role("button", name="Shut Down")
    with lab.page.expect_response(is_snapshot):  # A refresh must not take the focus away.
        expect(button).to_be_focused()
    lab.page.keyboard.press("Enter")
    lab.dialog.get_by_role("button", name="Cancel").click()
    expect(lab.dialog).to_be_hidden()
    assert kernel.pid in machine.usage(0)

    button.press("Enter")
    expect(lab.dialog.get_by_role("button", name="Cancel")).to_be_focused()  # It comes late.
    lab.dialog.get_by_role("button", name="Shut Down").press("Enter")
    expect(lab.owner("hog.ipynb")).to_have_count(0)
    assert machine.usage(0) == {}


def test_a_kernel_without_the_extension_is_suspended_or_told_why_not(lab, machine, server, driver):
    kernel = server.notebook("away.ipynb")
    kernel.ok(taking(1548))
    lab.open("away.ipynb")
    owner = lab.unfold(lab.owner("away.ipynb"))
    button, resume = (owner.get_by_role("button", name=name) for name in ("Suspend", "Resume"))
    expect(owner).to_contain_text("Suspendfrees 2 GiB")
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

    expect(resume).to_be_visible()
    driver.others(0, {0: 15000})
    expect(resume).to_have_count(0)
    cell = kernel.start(READ)
    expect(owner).to_contain_text(re.compile("waiting.*1st in line.*no interrupt reaches it"))
    expect(owner.locator(".tfa-button")).to_have_text(["Shut Down"])
    driver.recover()
    assert kernel.finish(cell).value == repr(STATE)
    expect(lab.status).to_have_text("GPU: 2 GiB")

    driver.refuse("Lock")
    button.click()
    expect(owner.get_by_role("status")).to_contain_text(re.compile("holds 2 GiB.*Lock failed"))
    owner.get_by_role("button", name="Dismiss").click()
    expect(owner.get_by_role("status")).to_have_count(0)
    resume.click()
    expect(owner.get_by_role("status")).to_have_text("Resumed.")
    expect(owner.locator(".tfa-button")).to_have_text(["Shut Down"])  # Now it knows better.


def test_others_have_no_buttons(lab, machine, driver):
    driver.others(1, {2**22 + 1: 2048, 0: 700})
    with holder(machine, 100, env={"JPY_SESSION_NAME": "/elsewhere/theirs.ipynb"}):
        expect(lab.owner("theirs.ipynb")).to_contain_text("600 MiB")
        expect(lab.owner("Unknown owner")).to_contain_text("2 GiB")
        expect(lab.sidebar).to_contain_text("GPU 1: 700 MiB unattributed")
        expect(lab.unfold(lab.owner("theirs.ipynb"))).to_contain_text("pid")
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
    owner = lab.unfold(lab.owner(HOSTILE))
    for text in ("12 GiB held", "of 17.4 GiB · GPUs 0, 1", "5.4 GiB reserved", "for 22.5 GiB"):
        expect(owner).to_contain_text(text)
    assert lab.sidebar.bounding_box()["width"] == 250
    assert lab.sidebar.evaluate(OVERFLOWING) == []
    owner.get_by_role("button", name="Shut Down").click()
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
    second = lab.unfold(lab.sidebar.get_by_role("listitem", name="GPU 1"))
    expect(second).to_contain_text(re.compile("Second\ufffd.*load n/a"))
    expect(lab.sidebar).to_contain_text("GPU 1: load n/a: not supported by this GPU")
    driver.unload()
    expect(lab.sidebar).to_contain_text("The NVIDIA driver is not loaded")
    expect(lab.owner("cpu.ipynb").locator(".tfa-total")).to_have_text(re.compile(r"[1-9]\d+ MiB"))
    expect(lab.status).to_contain_text("Host: ")
    driver.recover()
    expect(lab.sidebar.get_by_role("listitem", name="GPU 0")).to_contain_text("16 GiB")


def test_a_worker_is_stopped_and_a_kept_one_climbs_the_ladder(lab, machine, server):
    kernel = server.notebook("train.ipynb")
    kernel.ok(LOAD)
    owner = lab.owner("train.ipynb")

    busy = kernel.start(
        isolated(ALLOCATE + "held = empty(1024); import time; time.sleep(300)", "gpu=1 mem=4GB")
    )
    (used,) = wait_until(lambda: [mib for mib in machine.usage(1).values() if mib > 1024], 120)
    expect(lab.unfold(owner)).to_contain_text(re.compile(rf"{used / 1024:.1f} GiBrunningof 4 GiB"))
    owner.get_by_role("button", name="Stop").click()
    lab.dialog.get_by_role("button", name="Stop").click()
    assert "stopped from the GPU sidebar, with SIGTERM" in kernel.finish(busy).error
    assert machine.usage(1) == {}

    cell = "weights = empty(32); empty(1024); answer = 42"
    kernel.isolated(ALLOCATE + NO_TRIMS + cell, "gpu=1 mem=4GB keep")
    legend, variables = lab.unfold(owner).locator(".tfa-legend"), owner.locator(".tfa-variables")
    expect(legend).to_have_text(re.compile("32 MiB live1.* GiB cached.* other.* GiB reserved"))
    expect(variables).to_have_text("weights32 MiB")
    owner.get_by_role("button", name="Trim").click()
    expect(owner.get_by_role("status")).to_contain_text("Gave back 1 GiB")
    expect(owner.get_by_role("button", name="Trim")).to_have_count(0)
    expect(legend).not_to_contain_text("cached")
    assert sum(machine.usage(1).values()) < 1024

    owner.get_by_role("button", name="Suspend").click()
    expect(owner).to_contain_text(re.compile(r"Kept workersuspended.*needs 4 GiB to resume"))
    owner.locator("summary").press("Enter")
    expect(variables).to_have_count(0)
    lab.unfold(owner)
    expect(variables).to_have_text("weights32 MiB")
    assert machine.usage(1) == {}  # Asking has not resumed it.
    owner.get_by_role("button", name="Resume").click()
    expect(legend).to_contain_text("reserved")
    owner.get_by_role("button", name="Release").click()
    expect(owner).to_have_count(0)
    assert machine.usage(1) == {}
    assert kernel.eval("answer") == 42


@pytest.fixture
def save_settings(lab, server):
    """Yields a function that saves the plugin's settings, and returns the server's status."""

    def save(text):
        return server.request("PUT", "lab/api/settings/tfalloc-magic:plugin", {"raw": text})[0]

    yield save
    save("{}")
    lab.reload()


def test_polling_follows_the_setting_and_stops_when_no_one_looks(lab, server, save_settings):
    def requests_in(seconds):
        """Runs the page's clock forward, and returns how often the page asked for a snapshot."""
        lab.page.evaluate(COUNT_REQUESTS)
        for _ in range(seconds):
            lab.page.clock.run_for(1000)
            lab.page.evaluate("Promise.allSettled(snapshotRequests)")  # A poll awaits its answer.
        return lab.page.evaluate("snapshotRequests.length")

    lab.page.clock.install()
    wait_until(lambda: requests_in(1))
    lab.page.evaluate("jupyterapp.shell.activateById('filebrowser')")
    expect(lab.sidebar).to_be_hidden()
    assert requests_in(5) == 0

    assert save_settings('{"refreshSeconds": 0}') == 400
    assert save_settings('{"refreshSeconds": 60}') == 204
    lab.command("launcher:create")  # The palette gives the focus back to what had it.
    expect(lab.page.locator(".jp-Launcher:focus")).to_be_visible()  # It would close the palette.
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
    expect(lab.sidebar).to_contain_text("16 GiB")  # The layout is restored.
    wait_until(lambda: requests_in(5) == 0)  # The settings may load after the first request.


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
