"""What the sidebar's buttons say beforehand, and what they then do."""

import re
import sys

import psutil
from playwright.sync_api import expect

from tests.gpusim.driver import hold
from tests.labextension.cells import LOAD_WITHOUT_TENSORFLOW
from tests.support.kernels import isolated, wait_until

SLEEP = "import time; print(flush=True); time.sleep(300)"
BACKGROUND = """
import subprocess, threading, time
threading.Thread(target=time.sleep, args=[300], name="uploader", daemon=True).start()
nap = subprocess.Popen(["sleep", "300"]).pid
"""


def press(owner, name):
    owner.get_by_role("button", name=name, exact=True).click()


def choose(lab, choice, offered=None):
    """Answers the dialog. `offered` are its buttons after Cancel, in order."""
    if offered:
        expect(lab.dialog.locator(".jp-Dialog-footer button")).to_have_text(["Cancel", *offered])
    lab.dialog.get_by_role("button", name=choice, exact=True).click()
    expect(lab.dialog).to_be_hidden()


def start(kernel, code):
    """Starts a cell, and waits for its first output."""
    return kernel.read_until(kernel.start(code), lambda cell: cell.stdout)


def test_stop_and_release_name_what_they_end_and_offer_the_gentler_way(lab, machine, server):
    kernel = server.notebook("all.ipynb")
    kernel.ok(f"{LOAD_WITHOUT_TENSORFLOW}\nhistory = []")
    kernel.ok("%tfalloc gpu=0 mem=4GB isolate=all")
    kernel.ok(f"{hold(1000)}; del _cuda, _at, _context\nscore = 0.97; history.append(1)")
    owner = lab.unfold(lab.owner("all.ipynb"))

    cell = start(kernel, SLEEP)
    expect(owner).to_contain_text("Kept worker, cell")
    press(owner, "Stop")
    expect(lab.dialog).to_contain_text(re.compile("are lost: [^.]*score.*did to them: history"))
    choose(lab, "Interrupt", ["Interrupt", "Stop"])
    assert "KeyboardInterrupt" in kernel.finish(cell).error

    kernel.ok(f"numbers = (n for n in range(score > 0))\n{BACKGROUND}")
    background = re.compile(r"uploader.*sleep", re.DOTALL)
    press(owner, "Release")
    expect(lab.dialog).to_contain_text("numbers (generator) would be lost")
    expect(lab.dialog).to_contain_text(background)
    choose(lab, "Cancel", ["Suspend", "Release"])
    press(owner, "Stop")
    expect(lab.dialog).to_contain_text(background)
    choose(lab, "Suspend", ["Suspend", "Release", "Stop"])
    expect(owner.get_by_role("status")).to_contain_text("has left the GPU")
    assert (machine.usage(0), kernel.eval("next(numbers)")) == ({}, 0)

    kernel.ok("""
        class Slow:
            def __reduce__(self):
                while __import__("os").path.exists("wait"):
                    time.sleep(0.05)
                return int, ()
        slow = Slow()
    """)
    press(owner, "Release")
    expect(lab.dialog).to_be_visible()
    (server.root / "wait").touch()
    choose(lab, "Release")
    expect(owner.get_by_role("status")).to_have_text("Releasing…")
    expect(owner.get_by_role("button", name="Release")).to_be_disabled()
    expect(owner.get_by_role("button", name="Stop")).to_be_enabled()  # In case it is stuck.
    (server.root / "wait").unlink()
    expect(lab.sidebar).not_to_contain_text(re.compile("Kept worker|share is free"))
    after = kernel.ok("score, history")
    assert (after.value, "released on request" in after.text) == ("(0.97, [1])", True)


def test_a_bare_reservation_has_an_action_and_a_stopped_cell_says_why(lab, server):
    kernel = server.notebook("bare.ipynb")
    kernel.ok(f"{LOAD_WITHOUT_TENSORFLOW}\n%tfalloc gpu=0 mem=12GB")
    owner = lab.unfold(lab.owner("bare.ipynb"))
    expect(owner).to_contain_text("frees the 12 GiB reserved")
    expect(lab.sidebar.get_by_role("listitem", name="GPU 0")).to_have_text("GPU 04 GiB")
    press(owner, "Give up")
    expect(owner).to_have_count(0)

    kernel.isolated("answer = 42", "keep")
    expect(lab.unfold(owner)).to_contain_text("Kept worker12 GiB reserved")
    other = server.notebook("queued.ipynb")
    other.ok(LOAD_WITHOUT_TENSORFLOW)
    queued = other.start("%tfalloc gpu=0 mem=12GB wait=5m")
    waiter = lab.owner("queued.ipynb")
    turn = r"waiting \d+ s.*1st in line for 12 GiB; waits for bare.ipynb"
    expect(waiter).to_contain_text(re.compile(turn))
    press(lab.unfold(waiter), "Interrupt")  # Neither this nor the release needs a dialog.
    assert "KeyboardInterrupt" in other.finish(queued).error
    press(owner, "Release")
    expect(owner).to_have_count(0)
    assert kernel.eval("answer") == 42

    cell = start(kernel, isolated(f"import signal; signal.signal(15, lambda *_: 0); {SLEEP}"))
    expect(lab.unfold(owner)).to_contain_text("Worker, cell")
    press(owner, "Stop")
    held_back = []
    lab.page.route(re.compile("/tfalloc/stop"), lambda route: held_back.append(route), times=1)
    choose(lab, "Stop", ["Interrupt", "Stop"])
    expect(owner.get_by_role("status")).to_have_text("Stopping…")
    wait_until(lambda: lab.page.wait_for_timeout(10) or held_back)[0].continue_()
    error = kernel.finish(cell).error
    assert "stopped from the GPU sidebar" in error and "SIGKILL" in error and "memory" not in error


def test_namesakes_and_sharers_are_told_apart_and_a_rename_is_followed(lab, machine, server):
    first, second = (server.notebook(f"runs/run_{run}/train.ipynb") for run in "ab")
    first.ok(f"{LOAD_WITHOUT_TENSORFLOW}\n{hold(100)}\nweights = 1\n{BACKGROUND}")
    second.ok(hold(200))
    server.write_notebook("plots.ipynb")
    shared = {"path": "plots.ipynb", "type": "notebook", "kernel": {"id": first.id}}
    server.request("POST", "api/sessions", shared)
    expect(lab.unfold(lab.owner("run_a/"))).to_contain_text("shared withplots.ipynb")

    press(lab.owner("run_a/"), "Shut Down")
    users = "use this kernel:runs/run_a/train.ipynbplots.ipynb"
    expect(lab.dialog).to_contain_text(re.compile(f"{users}.*lost: .*weights.*uploader.*sleep 300"))
    nap = psutil.Process(first.eval("nap"))
    choose(lab, "Shut Down", ["Suspend", "Shut Down"])
    expect(lab.owner("run_a/")).to_have_count(0)
    wait_until(lambda: not nap.is_running() or nap.status() == psutil.STATUS_ZOMBIE)
    assert list(machine.usage(0)) == [second.pid]

    server.request("PATCH", "api/contents/runs/run_b", {"path": "runs/best"})
    lab.sidebar.get_by_title("Open runs/best/train.ipynb").click()
    expect(lab.status).to_have_text("GPU: 700 MiB")  # So it has opened with the same kernel.
    lab.close_documents()
    (server.root / "runs/best/train.ipynb").unlink()
    lab.sidebar.get_by_title("Open runs/best/train.ipynb").click()
    expect(lab.dialog).to_contain_text("has been moved or deleted")
    lab.page.keyboard.press("Escape")


def test_a_detached_script_is_its_notebooks_and_is_not_idle_at_work(lab, machine, server):
    kernel = server.notebook("launch.ipynb")
    source = f"{hold(100)}\nimport time; time.sleep(300)"  # The simulated GPU's load is its work.
    (server.root / "train.py").write_text(source)
    kernel.ok(hold(200))
    kernel.ok(f"__import__('os').system('nohup {sys.executable} train.py >/dev/null 2>&1 &')")
    script = psutil.Process(*wait_until(lambda: machine.usage(0).keys() - {kernel.pid}))
    try:
        owner = lab.unfold(lab.owner("launch.ipynb"))
        expect(owner).to_contain_text(re.compile(r"python\S* train.py600 MiB"))
        promise = "frees 700 MiB, while 600 MiB stays on the GPU"
        expect(owner).to_contain_text(promise)
        press(owner, "Shut Down")
        expect(lab.dialog).to_contain_text(re.compile(r"may keep running:python\S* train.py"))
        expect(lab.dialog).to_contain_text(promise)
        choose(lab, "Shut Down", ["Suspend", "Shut Down"])

        owner = lab.unfold(lab.owner("train.py"))
        expect(owner).to_contain_text(re.compile("running.*Started by launch.ipynb"))
        press(owner, "Stop")
        choose(lab, "Stop", ["Stop"])  # A shell's & makes it ignore an interrupt.
        wait_until(lambda: not machine.usage(0))
    finally:
        if script.is_running():
            script.kill()
