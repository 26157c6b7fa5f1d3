"""The sidebar on a crowded machine, drawn from a made-up snapshot."""

import re

from playwright.sync_api import expect

from tests.labextension.cells import OVERFLOWING
from tests.monitor.crowded import KERNELS, LONG_NAME, SNAPSHOT
from tfalloc_magic.monitor.document import document
from tfalloc_magic.monitor.server import sidebar
from tfalloc_magic.monitor.view_model import View

SMALL_TARGETS = """root => [...root.querySelectorAll('button, summary')]
    .filter(e => Math.min(e.offsetWidth, e.offsetHeight) < 24).map(e => e.outerHTML)"""
IS_WHOLE = "e => [e, ...e.children].every(part => part.scrollWidth <= part.clientWidth)"


def test_eight_gpus_twenty_notebooks_and_long_names_fit(lab):
    answer = {**document(SNAPSHOT), "view": sidebar.render(View(SNAPSHOT), KERNELS)}
    url = re.compile("/tfalloc/snapshot")
    lab.page.route(url, lambda route: route.fulfill(json=answer))
    try:
        wide = lab.owner("everywhere.ipynb")
        expect(wide.locator(".tfa-holding")).to_have_count(1)
        expect(wide).to_contain_text(re.compile("16 GiB.*GPUs 0-7.*idle 3 h"))
        name = lab.owner(LONG_NAME).locator(".tfa-name")
        assert name.bounding_box()["height"] < 30
        end = name.get_by_text("_v2.ipynb").bounding_box()
        assert (
            end["x"] + end["width"] <= name.bounding_box()["x"] + name.bounding_box()["width"] + 1
        )
        theirs = lab.owner("--checkpoint")
        assert theirs.locator(".tfa-user", has_text="beatrice").evaluate(IS_WHOLE)
        expect(theirs.get_by_role("button")).to_have_count(0)
        totals = lab.sidebar.locator(".tfa-totals", has_text="beatrice")
        expect(totals).to_contain_text(re.compile(r"9 GiB.*3 GiB reserved.*12 GiB idle.* 2 d\+"))
        expect(lab.owner("remote.ipynb")).to_contain_text("Job 42 is queued (Resources)")
        assert lab.sidebar.evaluate(OVERFLOWING) == lab.sidebar.evaluate(SMALL_TARGETS) == []
    finally:
        lab.page.unroute(url)
