"""The sidebar and the status bar, in JupyterLab and Notebook 7."""

import contextlib
import re

import pytest
from playwright.sync_api import TimeoutError as PlaywrightTimeoutError
from playwright.sync_api import expect

from tests.gpusim.driver import hold, holder, uuid
from tests.support.browser import Tab
from tests.support.kernels import wait_until

HOSTILE = "<img src=x onerror=document.title='run'>.ipynb"
OVERFLOWING = """root => [...root.querySelectorAll('.tfa-line > *')]
    .filter(e => e.getBoundingClientRect().right > root.getBoundingClientRect().right + 0.5)
    .map(e => e.outerHTML)"""


def is_snapshot(request):
    return "/tfalloc/snapshot" in request.url


@pytest.mark.core
def test_two_notebooks_are_found_by_name_and_a_click_opens_one(lab, server):
    first, second = server.notebook("work/first.ipynb"), server.notebook("second.ipynb")
    first.ok(hold(3596))
    second.ok(hold(1036, 1))
    expect(lab.owner("first.ipynb").locator(".tfa-total")).to_have_text("4 GiB")
    expect(lab.owner("second.ipynb").locator(".tfa-total")).to_have_text("1.5 GiB")
    expect(lab.owner("second.ipynb")).to_contain_text(f"GPU 1 · pid {second.pid}")
    card = lab.sidebar.get_by_role("listitem", name="GPU 0")
    expect(card).to_contain_text(re.compile("First.*4 GiB.*of 16 GiB.*12 GiB free.*load 50%"))
    expect(card.locator(".tfa-area")).to_have_attribute("d", re.compile(r"L[\d.]+,75\.0"))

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
    driver.lose(0)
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


def test_polling_follows_the_setting_and_stops_when_no_one_looks(lab, server):
    def requests_in(seconds):
        lab.page.wait_for_timeout(500)
        seen = []

        def note(request):
            seen.append(request)

        lab.page.on("request", note)
        lab.page.wait_for_timeout(1000 * seconds)
        lab.page.remove_listener("request", note)
        return sum(map(is_snapshot, seen))

    lab.page.evaluate("jupyterapp.shell.activateById('filebrowser')")
    expect(lab.sidebar).to_be_hidden()
    assert requests_in(3.5) == 0

    setting = "lab/api/settings/tfalloc-magic:plugin"
    assert server.request("PUT", setting, {"raw": '{"refreshSeconds": 0}'})[0] == 400
    assert server.request("PUT", setting, {"raw": '{"refreshSeconds": 60}'})[0] == 204
    lab.command("apputils:activate-command-palette")
    lab.page.keyboard.type("Show GPU Monitor")
    expect(lab.page.locator(".lm-CommandPalette-item.lm-mod-active")).to_contain_text("GPU Monitor")
    lab.page.keyboard.press("Enter")
    expect(lab.sidebar).to_be_visible()
    wait_until(
        lambda: (
            lab.page.wait_for_timeout(100)
            or "'current': 'tfalloc-sidebar'" in str(server.request("GET", "lab/api/workspaces"))
        )
    )
    lab.reload()
    expect(lab.sidebar).to_contain_text("of 16 GiB")  # The layout is restored.
    assert requests_in(2.5) == 0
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
