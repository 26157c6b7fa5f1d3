"""The sidebar on a crowded machine, drawn from a made-up snapshot."""

import re

import pytest
from playwright.sync_api import expect

from tests.labextension.cells import OVERFLOWING
from tests.monitor.crowded import KERNELS, LONG_NAME, SNAPSHOT
from tfalloc_magic.monitor.server import sidebar
from tfalloc_magic.monitor.view_model import View, document

SMALL_TARGETS = """root => [...root.querySelectorAll('button, summary')]
    .filter(e => e.checkVisibility() && Math.min(e.offsetWidth, e.offsetHeight) < 24)
    .map(e => e.outerHTML)"""
IS_WHOLE = "e => [e, ...e.children].every(part => part.scrollWidth <= part.clientWidth)"


@pytest.fixture
def crowded(lab):
    answer = {**document(SNAPSHOT), "view": sidebar.render(View(SNAPSHOT), KERNELS)}
    url = re.compile("/tfalloc/snapshot")
    lab.page.route(url, lambda route: route.fulfill(json=answer))
    expect(lab.owner("everywhere.ipynb")).to_have_text("everywhere.ipynb16 GiBidle 3 hGPUs 0-7")
    yield lab
    lab.page.unroute(url)


def test_eight_gpus_two_dozen_notebooks_and_long_names_fit(crowded):
    lab = crowded
    gpus = lab.sidebar.locator(".tfa-section").first
    expect(gpus.locator(".tfa-place")).to_have_count(8)
    assert gpus.bounding_box()["height"] < 300
    assert lab.owner("turn_b.ipynb").locator(".tfa-name > span").evaluate(IS_WHOLE)
    name = lab.owner(LONG_NAME).locator(".tfa-name")
    box, end = name.bounding_box(), name.get_by_text("_v2.ipynb").bounding_box()
    assert box["height"] < 30 and end["x"] + end["width"] <= box["x"] + box["width"] + 1
    theirs = lab.unfold(lab.owner("--checkpoint"))
    assert theirs.locator("summary > .tfa-cut", has_text="beatrice").evaluate(IS_WHOLE)
    expect(theirs.get_by_role("button")).to_have_count(0)
    totals = lab.sidebar.locator(".tfa-section > ul > .tfa-entry", has_text="beatrice")
    expect(totals).to_contain_text(re.compile(r"12 GiB9 GiB held and 3 .*12 GiB of that.* 2 d\+"))
    expect(lab.owner("remote.ipynb")).to_contain_text("Job 42 is queued (Resources)")
    assert lab.sidebar.evaluate(OVERFLOWING) == lab.sidebar.evaluate(SMALL_TARGETS) == []


def test_the_list_shows_whose_turn_it_is(crowded):
    lab = crowded
    expect(lab.owner("turn_b.ipynb")).to_contain_text("5 GiBsuspends in 1:20of 8 GiB · GPU 2")
    expect(lab.owner("broken.ipynb")).to_contain_text(re.compile("lost.*restart the kernel"))
    expect(lab.owner("Another container")).to_contain_text("30 GiBof 36 GiB · GPU 2carol")
    *_, sweep, away = lab.sidebar.locator(".tfa-owner").all()
    turn = "1st in line for 8 x 40 GiB; waits for another container (carol)"
    expect(sweep).to_have_text(f"sweep.ipynb0 MiBwaiting 3 minGPU 2{turn}")
    expect(lab.sidebar.get_by_role("listitem", name="GPU 2")).to_contain_text("GPU 232 GiB")
    expect(away).to_have_text("away.ipynbsuspended")
    assert away.bounding_box()["height"] < 30
    expect(lab.unfold(away).locator(".tfa-button")).to_have_text(["Resume", "Shut Down"])
    expect(lab.unfold(lab.owner("broken.ipynb")).locator(".tfa-button")).to_have_text(["Shut Down"])
