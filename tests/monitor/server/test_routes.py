import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.gpusim.driver import Driver, hold, holder
from tests.labextension.cells import LOAD_WITHOUT_TENSORFLOW
from tests.support.jupyter import Server
from tests.support.kernels import wait_until
from tests.support.probe import Probe
from tfalloc_magic.system.units import MIB

AUTHORIZER = """
import pathlib
from jupyter_server.auth import Authorizer

class Refuser(Authorizer):
    def is_authorized(self, handler, user, action, resource):
        refused = pathlib.Path(self.parent.root_dir, "refused")
        return not (refused.exists() and refused.read_text() == f"{action} {resource}")

c.ServerApp.authorizer_class = Refuser
"""
ACTIONS = ["stop", "release", "interrupt", "give-up", "preview", "variables"]
ACTIONS += ["trim", "suspend", "resume"]
ROUTES = [("GET", "snapshot"), *(("POST", action) for action in ACTIONS)]


@pytest.fixture(scope="module")
def machine(new_machine):
    return new_machine(GPUSIM_TRACE="1")


@pytest.fixture(scope="module")
def server(machine, tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("server"), machine.env, AUTHORIZER)
    yield server
    server.stop()
    assert not list(server.runtime.glob("*.notebook"))


@pytest.fixture(scope="module")
def kernel(server):
    kernel = server.notebook("work/a.ipynb")
    kernel.ok(hold(1000))
    return kernel


@pytest.fixture
def driver(machine):
    yield Driver(machine)
    Driver(machine).recover()


def listed(server, pid):
    """Waits until the route lists the process on a GPU, and returns its entry."""

    def find():
        processes = (p for card in server.snapshot()["cards"] for p in card["processes"])
        return next((process for process in processes if process["pid"] == pid), None)

    return wait_until(find)


def act(server, route, process, **changes):
    body = {"pid": process["pid"], "started": process["started"], **changes}
    return server.request("POST", f"tfalloc/{route}", body)[0]


def start_child(kernel, prelude=""):
    source = f"{prelude}\n{hold(100)}\nimport time; time.sleep(300)"
    kernel.ok(
        f"import subprocess; child = subprocess.Popen([{sys.executable!r}, '-c', {source!r}])"
    )
    return kernel.eval("child.pid")


def samples_taken(server):
    return server.log.read_text().count(f"gpusim[{server.process.pid}] nvmlDeviceGetCount")


def test_a_kernel_is_named_by_its_notebook(server, kernel):
    process = listed(server, kernel.pid)
    assert (process["notebook"], process["role"]) == ("work/a.ipynb", "kernel")
    assert process["memory"] == 1500 * MIB
    (entry,) = (entry for entry in server.snapshot()["kernels"] if entry["id"] == kernel.id)
    assert (entry["pid"], entry["path"]) == (kernel.pid, "work/a.ipynb")
    assert server.snapshot()["view"]["statuses"][kernel.id]["text"] == "GPU: 1.5 GiB"


def test_a_plain_kernel_is_idle_since_its_last_cell_for_every_user(machine, server, kernel):
    def idle_since():
        return listed(server, kernel.pid)["idle_since"]

    wait_until(idle_since)
    before = time.time()
    kernel.ok("pass")
    since = wait_until(lambda: (since := idle_since() or 0) > before - 0.001 and since)
    kernel.finish(kernel.start("pass", silent=True))  # As a variable inspector's request.
    with Probe(machine.env) as probe:
        process = wait_until(lambda: (p := probe.snapshot().cards[0].processes[0]).idle_since and p)
    assert (process.idle_since, process.idle_at_least) == (since, False)


def test_a_rename_reaches_every_view_and_a_restart_is_followed(machine, server):
    kernel = server.notebook("Untitled.ipynb")
    kernel.ok(hold(100, 1))
    server.request("PATCH", f"api/sessions/{kernel.session}", {"path": "named.ipynb"})
    wait_until(lambda: listed(server, kernel.pid)["notebook"] == "named.ipynb")
    with Probe(machine.env) as probe:
        assert probe.snapshot().cards[1].processes[0].notebook == str(server.root / "named.ipynb")
    server.request("POST", f"api/kernels/{kernel.id}/restart", {})
    kernel.client.wait_for_ready(timeout=120)
    kernel.ok(hold(100, 1))
    pid = kernel.eval("__import__('os').getpid()")
    assert pid != kernel.pid
    wait_until(lambda: listed(server, pid)["notebook"] == "named.ipynb")


@pytest.mark.parametrize(("method", "route"), ROUTES)
def test_every_route_needs_authentication(server, method, route):
    # The XSRF check comes first, so it is satisfied here to reach the one under test.
    headers = {"Cookie": "_xsrf=abcd", "X-XSRFToken": "abcd"}
    assert server.request(method, f"tfalloc/{route}", headers=headers)[0] == 403
    assert server.request(method, f"tfalloc/{route}")[0] in (200, 400)


@pytest.mark.parametrize(
    ("refused", "statuses"),
    [
        ("read tfalloc", [403, *[400] * 9]),
        ("write tfalloc", [200, *[403] * 9]),
        ("write kernels", [200, *[403] * 9]),
        ("execute kernels", [200, *[400] * 6, *[403] * 3]),
    ],
)
def test_every_route_asks_the_authorizer(server, refused, statuses):
    (server.root / "refused").write_text(refused)
    try:
        assert [server.request(m, f"tfalloc/{route}")[0] for m, route in ROUTES] == statuses
    finally:
        (server.root / "refused").unlink()


@pytest.mark.parametrize(
    "body",
    [
        b"{",
        b"\xff",
        b"[" * 1000,
        [],
        {"pid": 4194400},
        {"pid": "4194400", "started": 1},
        {"pid": True, "started": 1},
        {"pid": 10**30, "started": 1},
    ],
    ids=lambda body: repr(body)[:30],
)
def test_a_malformed_request_is_refused(server, body):
    status, answer = server.request("POST", "tfalloc/stop", body)
    assert (status, "pid and started" in answer["message"]) == (400, True)


@pytest.mark.parametrize(
    ("prelude", "ending"),
    [("", signal.SIGTERM), ("import signal; signal.signal(15, signal.SIG_IGN)", signal.SIGKILL)],
    ids=["willing", "stubborn"],
)
def test_a_child_is_stopped_while_its_kernel_is_busy(server, kernel, prelude, ending):
    child = listed(server, start_child(kernel, prelude))
    assert (child["role"], child["kernel"]) == ("child", kernel.pid)
    busy = kernel.start("child.wait()")
    assert act(server, "stop", child) == 204
    assert kernel.finish(busy).value == str(-ending)


def test_only_the_very_process_of_our_own_kernel_is_acted_on(machine, server, kernel):
    child = listed(server, start_child(kernel))
    with holder(machine, 100) as stranger:
        for route in ACTIONS:
            assert act(server, route, listed(server, stranger.pid), action="stop") == 403
        assert stranger.poll() is None
    started = psutil.Process(server.process.pid).create_time()
    assert act(server, "stop", {"pid": server.process.pid, "started": started}) == 403
    assert act(server, "stop", listed(server, kernel.pid)) == 403
    assert act(server, "stop", child, started=child["started"] - 0.01) == 410  # A reused pid.
    assert act(server, "release", child) == act(server, "give-up", child) == 409
    assert act(server, "preview", child, action=["stop"]) == 400
    assert kernel.eval("child.poll()") is None
    kernel.ok("child.kill(); child.wait()")
    assert act(server, "stop", child) == act(server, "suspend", child) == 410


def test_a_release_that_cannot_deliver_a_value_says_so_before_and_after(server):
    def kept_worker():
        reserved = server.snapshot()["cards"][1]["reserved"]
        return next(
            ({"pid": p["pid"], "started": p["started"]} for p in reserved if p["release_at"]), 0
        )

    kernel = server.notebook("held.ipynb")
    kernel.ok(f"{LOAD_WITHOUT_TENSORFLOW}\n%tfalloc gpu=1 mem=2GB isolate=all")
    kernel.ok("class Huge:\n    def __reduce__(self): raise MemoryError\nhuge = Huge()")
    worker = wait_until(kept_worker)
    _, answer = server.request("POST", "tfalloc/preview", {**worker, "action": "release"})
    assert "huge would keep the worker from its release" in str(answer["dialog"])
    status, answer = server.request("POST", "tfalloc/release", {**worker, "wait": True})
    assert (status, "stays, since huge" in answer["message"]) == (409, True)
    assert act(server, "stop", worker) == 204
    wait_until(lambda: "stopped from the GPU sidebar" in kernel.run("pass").text)
    kernel.ok("%tfalloc reset")  # A holder reads the driver, whose trace would count as activity.


def test_a_running_cell_is_neither_searched_nor_trimmed(server):
    kernel = server.notebook("busy.ipynb")
    kernel.ok(LOAD_WITHOUT_TENSORFLOW)
    named = {"pid": kernel.pid, "started": psutil.Process(kernel.pid).create_time()}
    assert server.request("POST", "tfalloc/variables", named)[1]["variables"] == []
    cell = kernel.start("import time; print(flush=True); time.sleep(300)")
    kernel.read_until(cell, lambda cell: cell.stdout)
    assert server.request("POST", "tfalloc/variables", named)[1]["variables"] is None
    assert act(server, "trim", named) == 409
    assert act(server, "interrupt", named) == 204
    assert "KeyboardInterrupt" in kernel.finish(cell).error


def test_a_slow_driver_holds_up_no_other_route_and_is_asked_once(server, driver):
    last = server.snapshot()["time"]
    before = samples_taken(server)
    driver.delay(3, card=0)

    def next_snapshot():
        return wait_until(lambda: (data := server.snapshot())["time"] != last and data)

    with ThreadPoolExecutor(6) as pool:
        clients = [pool.submit(next_snapshot) for _ in range(6)]
        wait_until(lambda: samples_taken(server) > before)
        assert server.request("GET", "api/kernels")[0] == 200
        assert not any(client.done() for client in clients)
        assert len({client.result()["time"] for client in clients}) == 1
    assert samples_taken(server) == before + 1


def test_nothing_is_sampled_unasked_and_asking_is_not_activity(server):
    def last_activity():
        return server.request("GET", "api/status")[1]["last_activity"]

    def asking_leaves_no_trace():
        before = last_activity()
        server.snapshot()
        taken = samples_taken(server)
        time.sleep(1.5)  # No event marks that nothing happens.
        assert samples_taken(server) == taken
        return last_activity() == before

    wait_until(asking_leaves_no_trace)  # An earlier test's kernel may still be talking.


def test_a_driver_outage_is_explained_and_ends(server, kernel, driver):
    driver.unload()
    outage = wait_until(lambda: (data := server.snapshot())["error"] and data)
    assert "not loaded" in outage["notices"][0]
    (process,) = (p for p in outage["host"]["processes"] if p["pid"] == kernel.pid)
    assert (process["notebook"], process["host_memory"] > 10 * MIB) == ("work/a.ipynb", True)
    driver.recover()
    assert listed(server, kernel.pid)["memory"] == 1500 * MIB


def test_a_driver_that_hangs_is_reported_and_its_late_answer_is_used(server, driver):
    driver.delay(10, card=0)
    status, answer = wait_until(
        lambda: (reply := server.request("GET", "tfalloc/snapshot"))[0] != 200 and reply
    )
    assert (status, answer["message"]) == (503, "The NVIDIA driver is not answering.")
    assert len(server.snapshot()["cards"]) == 2


def test_a_kernel_of_the_server_has_a_hash_seed_for_its_workers(kernel):
    kernel.ok("from tfalloc_magic import isolated")
    result = kernel.ok("isolated(gpu='none')(lambda: hash('word'))() == hash('word')")
    assert (result.value, result.stderr) == ("True", "")


def test_the_servers_own_metrics_have_our_series(server, kernel):
    status, body = server.request("GET", "metrics")
    text = body.decode()
    assert status == 200 and "kernel_currently_running_total" in text and "ipynb" not in text
    held = [line for line in text.splitlines() if line.startswith("tfalloc_memory_held_bytes")]
    processes = [process for card in server.snapshot()["cards"] for process in card["processes"]]
    assert sum(float(line.split()[-1]) for line in held) == sum(p["memory"] for p in processes) > 0
    assert server.request("GET", "metrics", headers={"Authorization": "token no"})[0] == 403
