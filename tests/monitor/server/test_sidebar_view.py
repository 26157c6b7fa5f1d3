"""The words, groups and buttons that the server sends to the sidebar."""

import re

import pytest

from tfalloc_magic.gpus.model import Card, Host, Process, Snapshot
from tfalloc_magic.monitor import html
from tfalloc_magic.monitor.server import sidebar
from tfalloc_magic.monitor.server.kernels import Kernel
from tfalloc_magic.monitor.view_model import View
from tfalloc_magic.units import GIB, MIB

pytestmark = pytest.mark.core

NOW = 1_000_000.0
KERNEL = Kernel("k", 50, "idle", NOW - 130, "work/a.ipynb", "notebook", None, "kernel.json")


def process(role, memory=GIB, pid=51, **fields):
    known = {"notebook": KERNEL.path, "kernel": KERNEL.pid, "started": NOW - 5, "role": role}
    return Process(pid, memory, **{**known, **fields})


def view(*processes, used=4 * GIB, **fields):
    card = Card(0, "GPU-0", "Big", 16 * GIB, used, 16 * GIB - used, processes, **fields)
    return View(Snapshot((card,), time=NOW))


def holding(process, kernels=(KERNEL,)):
    return sidebar.render(view(process), kernels)["owners"][0]["holdings"][0]


def test_processes_are_grouped_by_notebook_and_a_hidden_pid_stays_apart():
    hidden = Process(KERNEL.pid, GIB)
    shown = view(process("kernel", pid=KERNEL.pid), process("worker", 2 * GIB), hidden)
    ours, unknown = sidebar.render(shown, [KERNEL])["owners"]
    assert (ours["name"]["text"], ours["folder"]) == ("a.ipynb", "work")
    assert (ours["total"]["text"], ours["kernel"]["id"]) == ("3 GiB", "k")
    assert (unknown["name"]["text"], unknown["kernel"]) == ("Unknown owner", None)


def test_the_bar_is_divided_and_coloured_as_in_the_widget():
    shown = view(process("worker", 2 * GIB, share=4 * GIB))
    segments = sidebar.render(shown, [])["places"][0]["segments"]
    drawn = re.findall(r'"tfm-(\w+)" title=.*?width:(.*?)%;color:(#\w+)', html.bar(shown.places[0]))
    assert [(s["kind"], str(s["percent"]), s["colour"]) for s in segments] == drawn
    assert [segment["tooltip"] for segment in segments] == [
        "a.ipynb: 2 GiB",
        "Unattributed: 2 GiB",
        "Reserved for a.ipynb: 2 GiB",
    ]


@pytest.mark.parametrize(
    ("memory", "figure"),
    [(GIB, "1 / 4 GiB"), (600 * MIB, "600 MiB / 4 GiB"), (None, "n/a / 4 GiB")],
)
def test_a_unit_that_the_share_also_has_is_written_once(memory, figure):
    assert holding(process("worker", memory, share=4 * GIB))["figure"]["text"] == figure


@pytest.mark.parametrize(
    ("seconds", "countdown"),
    [(0.5, "Releasing…"), (65, "Release in 1:05"), (4000, "Release in 1 h 6 min")],
)
def test_a_kept_worker_is_idle_and_counts_down(seconds, countdown):
    kept = holding(process("kept", release_at=NOW + seconds, idle_since=NOW - 130))
    assert (kept["idle"]["text"], kept["countdown"]) == ("idle 2 min", countdown)


def test_only_what_works_for_a_kernel_of_this_server_can_be_stopped():
    (stop,) = holding(process("worker", cell=3))["buttons"]
    assert stop["tooltip"] == "Stop worker, cell 3 of a.ipynb"
    assert holding(process("kernel", pid=KERNEL.pid))["buttons"] == []
    assert holding(process("kept", release_at=NOW + 60), kernels=[])["buttons"] == []


@pytest.mark.parametrize(
    ("shown", "text"),
    [
        (view(process("worker"), process("task", pid=52)), "GPU: 2 GiB"),
        (view(process("worker"), process("task", None, pid=52)), "GPU: n/a"),
        (view(used=0), "GPU: 0 MiB"),
        (view(Process(7, GIB)), "GPU: n/a"),
        (view(waiting=(process("kernel", None, share=GIB),)), "GPU: waiting"),
        (
            View(Snapshot(host=Host("n", GIB, 0, (process("spare", host_memory=MIB),)))),
            "Host: 1 MiB",
        ),
    ],
    ids=["sum", "no figure", "nothing", "container", "waiting", "no GPU"],
)
def test_the_status_bar_says_what_a_notebook_holds(shown, text):
    assert sidebar.render(shown, [KERNEL])["statuses"]["k"]["text"] == text
