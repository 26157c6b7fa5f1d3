"""What every view says of suspended processes, and of kept workers that wait for their work."""

import html
import json
import re
import time

import pytest

from tfalloc_magic.gpus.model import Card, Host, Process, Snapshot
from tfalloc_magic.monitor.html import bundle
from tfalloc_magic.monitor.server import sidebar
from tfalloc_magic.monitor.server.kernels import Kernel, Session
from tfalloc_magic.monitor.view_model import View, document
from tfalloc_magic.settings.readers import YEAR
from tfalloc_magic.system.units import GIB

pytestmark = pytest.mark.core

COSTS = "9 GiB of host memory, needs 8 GiB to resume"


def process(role, **fields):
    pid = 52 if role == "child" else 51
    return Process(pid, GIB, notebook="a.ipynb", kernel=50, started=1.0, role=role, **fields)


def suspended(role, **fields):
    return process(role, share=8 * GIB, host_memory=9 * GIB, suspended=True, **fields)


def machine(driver="570.1", room=16 * GIB, **lists):
    card = Card(0, "GPU-0", "Big", 16 * GIB, 0, 16 * GIB, room=room, **lists)
    return Snapshot((card,), driver=driver)


def drawn(snapshot, state="idle"):
    kernel = Kernel("k", 50, state, None, (Session("a.ipynb", "notebook", None),), "kernel.json")
    return sidebar.render(View(snapshot), [kernel])


def holding(snapshot):
    (only,) = drawn(snapshot)["owners"][0]["processes"]
    return only


def actions(shown):
    return [button["action"] for button in shown["buttons"]]


@pytest.fixture(params=["text/plain", "text/html", "sidebar"])
def read(request):
    """Returns a function that gives a view's words in lower case, with single spaces."""

    def read(snapshot):
        if request.param == "sidebar":
            (owner,), shown = drawn(snapshot)["owners"], holding(snapshot)
            return " ".join([shown["figure"], *owner["alerts"], *shown["details"]]).lower()
        text = bundle(snapshot)[request.param]
        if request.param == "text/html":
            tags = '<style>.*?</style>|<(?!tr class="tfm-is-suspended).*?>'  # That has a tooltip.
            text = html.unescape(re.sub(tags, " ", text, flags=re.DOTALL))
        return " ".join(text.lower().split())

    return read


@pytest.mark.parametrize("where", ["suspended", "waiting", "reserved"])
def test_a_suspended_process_shows_what_it_uses_and_needs(read, where):
    shown = read(machine(**{where: (suspended("kernel"),)}))
    assert (shown.count(COSTS.lower()), where in shown) == (1, True)


def test_a_process_over_its_share_is_marked(read):
    greedy = process("kernel", over_share=5 * GIB, family_share=4 * GIB)
    assert "over its share of 4 gib by 5 gib" in read(machine(processes=(greedy,)))


def test_what_a_worker_waits_for_is_shown_as_text(read):
    worker = process("kept", waiting_for="thread <b>[red]x\x1b\n")
    assert "release waits for thread <b>[red]x?" in read(machine(processes=(worker,)))


def test_a_suspended_process_takes_no_part_of_the_bar_and_is_in_the_json():
    snapshot = machine(suspended=(suspended("kernel"),))
    assert View(snapshot).places[0].segments() == []
    (listed,) = json.loads(json.dumps(document(snapshot)))["cards"][0]["suspended"]
    assert (listed["share"], listed["host_memory"], listed["suspended"]) == (8 * GIB, 9 * GIB, True)
    status = drawn(snapshot)["statuses"]["k"]
    assert (status["text"], COSTS in status["tooltip"]) == ("GPU: suspended", True)


@pytest.mark.parametrize("where", ["suspended", "waiting"])
def test_a_suspended_worker_can_be_released_and_stopped(where):
    shown = holding(machine(**{where: (suspended("kept", release_at=time.time() + YEAR),)}))
    assert ("Release in" in str(shown["details"]), actions(shown)) == (False, ["release", "stop"])


def test_a_worker_that_waits_for_work_has_no_countdown_and_can_be_released():
    shown = holding(machine(processes=(process("kept", waiting_for="thread fit"),)))
    assert ("Release in" in str(shown["details"]), actions(shown)) == (False, ["release", "stop"])


def test_a_kept_worker_that_runs_a_cell_has_no_release_even_if_it_is_suspended():
    for snapshot in (
        machine(processes=(process("kept", cell=3),)),
        machine(suspended=(suspended("kept", cell=3),)),
    ):
        shown = holding(snapshot)
        assert (shown["name"]["text"], actions(shown)) == ("Kept worker, cell 3", ["stop"])


@pytest.mark.parametrize(
    ("snapshot", "state", "offered"),
    [
        (machine(processes=(process("kernel"),)), "idle", True),
        (machine(processes=(process("child"), process("kept"))), "idle", True),
        (machine(processes=(process("kernel"),)), "busy", False),
        (machine(processes=(process("child"), process("task"))), "idle", False),
        (machine(reserved=(process("kernel", share=GIB),)), "idle", False),
        (machine(suspended=(suspended("kernel"),)), "idle", False),
        (Snapshot(host=Host("n", GIB, 0, (process("kernel", host_memory=GIB),))), "idle", False),
    ],
    ids=["kernel", "kept", "busy", "others", "reserved", "suspended", "no GPU"],
)
def test_suspend_is_offered_for_an_idle_kernel_that_holds_memory(snapshot, state, offered):
    assert ("suspend" in actions(drawn(snapshot, state)["owners"][0])) == offered
    assert actions(sidebar.render(View(snapshot), [])["owners"][0]) == []


@pytest.mark.parametrize(
    ("driver", "fields", "effect"),
    [
        ("570.1", {"share": 4 * GIB}, "frees 1 GiB and the 3 GiB reserved"),
        ("555.42", {"share": 4 * GIB}, "frees the 3 GiB reserved, while 1 GiB stays on the GPU"),
        ("555.42", {"cached": GIB // 4}, "frees 256 MiB, while 768 MiB stays on the GPU"),
        ("555.42", {}, None),
        ("570.1", {"only_trims": True}, None),
        ("570.1", {"trimmed": True, "cached": GIB // 4}, None),
    ],
)
def test_suspend_promises_only_what_it_frees(driver, fields, effect):
    (owner,) = drawn(machine(driver, processes=(process("kernel", **fields),)))["owners"]
    assert {each["action"]: each["effect"] for each in owner["buttons"]}.get("suspend") == effect


@pytest.mark.parametrize(
    ("room", "gives_way", "offered"), [(8, False, True), (7, False, False), (7, True, True)]
)
def test_resume_is_offered_if_there_is_room_or_an_idle_holder_makes_it(room, gives_way, offered):
    other = Process(7, GIB, started=1.0, gives_way=gives_way)
    snapshot = machine(room=room * GIB, processes=(other,), suspended=(suspended("kernel"),))
    assert ("resume" in actions(drawn(snapshot)["owners"][1])) == offered
