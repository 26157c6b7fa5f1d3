"""The words, groups and buttons that the server sends to the sidebar."""

import re

import pytest

from tfalloc_magic.gpus.model import Card, Host, Process, Snapshot
from tfalloc_magic.monitor import html
from tfalloc_magic.monitor.server import sidebar
from tfalloc_magic.monitor.server.kernels import Kernel, Session
from tfalloc_magic.monitor.view_model import View
from tfalloc_magic.system.units import GIB, MIB

pytestmark = pytest.mark.core

NOW = 1_000_000.0
KERNEL = Kernel(
    "k", 50, "idle", NOW - 130, (Session("work/a.ipynb", "notebook", None),), "kernel.json"
)


def process(role, memory=GIB, pid=51, **fields):
    known = {"notebook": KERNEL.notebook, "kernel": KERNEL.pid, "started": NOW - 5, "role": role}
    return Process(pid, memory, **{**known, **fields})


def view(*processes, used=4 * GIB, **fields):
    card = Card(0, "GPU-0", "Big", 16 * GIB, used, 16 * GIB - used, processes, **fields)
    return View(Snapshot((card,), time=NOW))


def holding(process, kernels=(KERNEL,)):
    return sidebar.render(view(process), kernels)["owners"][0]["processes"][0]


def test_processes_are_grouped_by_notebook_and_a_hidden_pid_stays_apart():
    hidden = Process(KERNEL.pid, GIB)
    shown = view(process("kernel", pid=KERNEL.pid), process("worker", 2 * GIB), hidden)
    ours, unknown = sidebar.render(shown, [KERNEL])["owners"]
    assert (ours["name"]["text"], ours["name"]["tooltip"]) == ("a.ipynb", "work/a.ipynb")
    assert (ours["total"], ours["kernel"]["id"]) == ("3 GiB", "k")
    assert (unknown["name"]["text"], unknown["kernel"]) == ("Unknown owner", None)


def test_the_bar_is_divided_and_coloured_as_in_the_widget():
    shown = view(process("worker", 2 * GIB, share=4 * GIB))
    segments = sidebar.render(shown, [])["places"][0]["segments"]
    drawn = re.findall(r'"tfm-(\w+)" title=.*?width:(.*?)%;color:(#\w+)', html.bar(shown.places[0]))
    assert [(s["kind"], str(s["percent"]), s["colour"]) for s in segments] == drawn
    assert [segment["tooltip"] for segment in segments] == [
        "a.ipynb: 2 GiB held",
        "2 GiB unattributed",
        "a.ipynb: 2 GiB reserved",
    ]


def test_a_share_that_a_kernel_lends_to_its_worker_and_programs_counts_once():
    kernel, worker = process("kernel", pid=50, share=8 * GIB), process("kept", share=4 * GIB)
    shown = sidebar.render(view(kernel, worker, process("child", pid=52)), [KERNEL])
    assert shown["owners"][0]["where"] == "of 8 GiB · GPU 0"
    assert shown["users"][0]["figure"] == "8 GiB"


def test_room_is_rounded_down():
    assert sidebar.render(view(room=3 * GIB - MIB), [])["places"][0]["room"] == "2.9 GiB"


@pytest.mark.parametrize(
    ("processes", "state"),
    [
        ([process("kernel")], "running"),
        ([process("kernel", idle_since=NOW - 5)], "running"),
        ([process("kernel", idle_since=NOW - 130)], "idle 2 min"),
        ([process("kernel", idle_since=NOW - 130), process("child", pid=52)], "running"),
        ([process("kernel", suspends_at=NOW + 80)], "suspends in 1:20"),
        ([process("kernel", suspends_at=NOW + 4000)], "suspends in 1 h 6 min"),
        ([process("kernel", gives_way=True)], "suspends on demand"),
        ([process("kernel", trimmed=True)], "suspended"),
    ],
)
def test_a_notebook_has_one_state_and_its_users_totals_agree(processes, state):
    shown = sidebar.render(view(*processes), [KERNEL])
    assert shown["owners"][0]["state"]["text"] == state
    was_long_ago = processes[0].idle_since == NOW - 130
    assert ("idle" in str(shown["users"])) == was_long_ago


def test_a_kept_worker_counts_down():
    assert "Release in 1:05" in holding(process("kept", release_at=NOW + 65))["details"]


def test_a_long_list_of_variables_ends_with_the_sum_of_the_rest():
    listed = sidebar.variables([(f"v\u202e{n}", GIB) for n in range(8)])["view"]
    assert [(v["name"]["text"], v["figure"]) for v in listed[4:]] == [
        ("v?4", "1 GiB"),
        ("3 more", "3 GiB"),
    ]


def test_only_what_works_for_a_kernel_of_this_server_can_be_stopped():
    (stop,) = holding(process("worker", cell=3))["buttons"]
    assert stop["action"] == "stop"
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
