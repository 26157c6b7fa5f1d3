import re
import time
from html.parser import HTMLParser

import pytest

from tfalloc_magic.gpus.model import Card, Host, Process, Snapshot
from tfalloc_magic.monitor.html import bundle
from tfalloc_magic.system.units import GIB, MIB

pytestmark = pytest.mark.core


class Page(HTMLParser):
    """The tags and the visible words of some HTML."""

    def __init__(self, source):
        super().__init__()
        self.tags, self.words = [], []
        self.feed(re.sub("<style>.*?</style>", "", source))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.words += data.split()


def card(*processes, **fields):
    sizes = {"total": 16 * GIB, "used": 4 * GIB, "free": 12 * GIB}
    sensors = {"utilization": 87, "temperature": 62, "power": 210.4}
    return Card(0, "GPU-0", "Big", processes=processes, **{**sizes, **sensors, **fields})


def process(memory=4 * GIB, pid=4_200_000, **fields):
    known = {"user": "ann", "command": "/bin/python x.py", "started": time.time() - 200}
    return Process(pid, memory, **{**known, **fields})


@pytest.fixture(params=["text/plain", "text/html"])
def read(request):
    """Returns a function that gives what a reader sees of some GPUs, with single spaces."""

    def read(*cards, **fields):
        shown = bundle(Snapshot(cards, **fields))[request.param]
        return " ".join(Page(shown).words if "html" in request.param else shown.split())

    return read


def test_a_worker_is_shown_with_its_notebook_cell_share_and_user(read):
    worker = process(notebook="/a/train.ipynb", role="worker", kernel=5, cell=3, share=8 * GIB)
    shown = read(card(worker))
    assert "GPU 0 Big load 87% · 62 °C · 210 W" in shown
    assert "4 GiB of 16 GiB" in shown
    assert re.search("train.ipynb .*4 GiB 8 GiB .*ann 4200000", shown)
    assert "worker, cell 3" in shown and "running" in shown
    assert "unattributed" not in shown


def test_unattributed_memory_reservations_and_waiters_have_rows(read):
    shown = read(
        card(
            reserved=(process(None, notebook="a.ipynb", share=2 * GIB),),
            waiting=(process(None, notebook="b.ipynb", share=14 * GIB),),
        )
    )
    assert re.search("unattributed 4 GiB", shown)
    assert re.search("a.ipynb (running )?reserved 2 GiB", shown)
    assert "waiting" in shown and "1st in line for 14 GiB" in shown


def test_a_kept_worker_says_when_it_will_be_released(read):
    soon = time.time() + 100
    assert time.strftime("kept until %H:%M:%S", time.localtime(soon)) in read(
        card(process(role="kept", release_at=soon))
    )
    assert "kept worker" in read(card(process(role="kept", release_at=10**17)))


def test_unknown_is_not_available_with_its_reason_given_once(read):
    blind = card(
        process(None, unknown={"memory": "no figure"}),
        process(None, unknown={"memory": "no figure"}),
        power=None,
        unknown={"power": "not supported"},
    )
    shown = read(blind, blind, Card(2, "", "Gone", error="the GPU is lost"))
    assert "62 °C · power n/a" in shown
    assert shown.count("power n/a: not supported.") == 1
    assert shown.count("memory by process n/a: no figure.") == 1
    assert "GPU 2 Gone n/a: the GPU is lost" in shown


def test_a_gpu_with_no_memory_figure_still_lists_its_processes(read):
    shown = read(card(process(), total=None, used=None, free=None, unknown={"used": "why"}))
    assert "memory n/a: why." in shown
    assert "python x.py" in shown


def test_with_no_driver_it_says_why_and_shows_host_memory(read):
    kernel = process(None, notebook="a.ipynb", role="kernel", host_memory=300 * MIB)
    shown = read(error="No driver.", host=Host("node1", 64 * GIB, 8 * GIB, (kernel,)))
    assert "No driver. Showing host memory instead." in shown
    assert "8 GiB of 64 GiB" in shown
    assert re.search("a.ipynb (kernel )?300 MiB", shown)


@pytest.mark.parametrize("name", ['"><img src=x onerror=f()>.ipynb', "[bold]:smile:[x.ipynb"])
def test_names_stay_text(read, name):
    hostile = card(process(notebook=name, command=name))
    assert name in read(hostile)
    tags = Page(bundle(Snapshot((hostile,)))["text/html"]).tags
    assert not [tag for tag, attributes in tags if tag == "img" or "onerror" in attributes]


def test_names_cannot_steer_a_terminal(read):
    shown = read(card(process(notebook="a\x1b[2J\x9b\u202e\nb.ipynb")))
    assert "a?[2J?? b.ipynb" in shown


def test_odd_text_from_the_driver_or_a_process_can_be_sent_and_steers_nothing():
    odd = "x\udcf8\x1b[2J\u202e\0"
    waiter = process(None, 9, share=GIB, place=1, waiting_since=1e20, waits_for=("4200000",))
    holder = process(notebook=odd, user=odd * 500, command=odd, suspends_at=1e17, live=10**20)
    cards = card(holder, waiting=(waiter,), unknown={"power": odd}), Card(1, odd, odd, error=odd)
    for shown in bundle(Snapshot(cards, driver=odd)).values():
        assert b"x??[2J??" in shown.encode() and not set("\x1b\u202e\0") & set(shown)


def test_the_bar_is_divided_by_process_with_the_unused_share_hatched():
    shared = card(process(2 * GIB, kernel=8, share=8 * GIB), process(GIB, pid=9, kernel=16))
    tags = Page(bundle(Snapshot((shared,)))["text/html"]).tags
    spans = [attributes for _, attributes in tags if "width" in attributes.get("style", "")]
    parts = [(span["class"], *span["style"].split(";")) for span in spans[:4]]
    assert [part[:2] for part in parts] == [
        ("tfm-held", "width:12.5%"),
        ("tfm-held", "width:6.2%"),
        ("tfm-unattributed", "width:6.2%"),
        ("tfm-reserved", "width:37.5%"),
    ]
    assert parts[0][2] == parts[3][2] != parts[1][2]
