import getpass
import os
import signal
import sys
import time

import pytest

from tests.gpusim.driver import Driver, hold, holder, uuid
from tests.support.kernels import wait_until
from tfalloc_magic.system.units import GIB, MIB

POST = "import os\nfrom tfalloc_magic.gpus.registry import Label, Posting, Reservation\n"
FORK = f"""
import os, sys
ready, tell = os.pipe()
if not (child := os.fork()):
    {hold(200)}
    os.write(tell, b".")
    __import__("time").sleep(300)
    os._exit(0)
os.read(ready, 1)
"""


def on_gpu(probe, index=0):
    return {process.pid: process for process in probe.snapshot().cards[index].processes}


def test_a_plain_process_has_a_user_a_command_and_an_age(machine, probe):
    before = time.time()
    with holder(machine, 100, env={"JPY_SESSION_NAME": None}) as started:
        process = on_gpu(probe)[started.pid]
    assert process.user == getpass.getuser()
    assert "python" in process.command
    assert "libcuda" in process.command
    assert 0 <= process.age <= time.time() - before + 2
    assert (process.notebook, process.role, process.share) == (None, None, None)


@pytest.mark.core
def test_a_kernel_and_its_fork_belong_to_its_notebook(machine, probe, new_kernel):
    kernel = new_kernel(env={**machine.env, "JPY_SESSION_NAME": "/notebooks/a.ipynb"}, load=False)
    kernel.ok(FORK)
    kernel.ok(hold(100))
    found = {pid: (p.role, p.kernel, p.notebook) for pid, p in on_gpu(probe).items()}
    assert found == {
        kernel.pid: ("kernel", kernel.pid, "/notebooks/a.ipynb"),
        kernel.eval("child"): ("child", kernel.pid, "/notebooks/a.ipynb"),
    }


def test_a_label_gives_a_worker_its_role_cell_and_share(machine, probe):
    post = POST + (
        "posted = [Posting(Label(os.getpid(), 'kept', os.getppid(), 7, 1234)), "
        f"Posting(Reservation(os.getpid(), {uuid(0)!r}, {2 * GIB}, owner=os.getppid()))]"
    )
    with holder(machine, 100, then=post):
        card = probe.snapshot().cards[0]
    (worker,) = card.processes
    assert (worker.role, worker.cell, worker.release_at) == ("kept", 7, 1234)
    assert (worker.kernel, worker.share, card.reserved) == (os.getpid(), 2 * GIB, ())


def test_a_label_cannot_give_a_process_to_a_stranger(machine, probe):
    post = POST + f"posted = Posting(Label(os.getpid(), 'worker', {probe.pid}))"
    with holder(machine, 100, then=post) as process:
        assert on_gpu(probe)[process.pid].kernel is None


def test_reservations_and_the_queue_are_shown(machine, probe):
    probe.run(
        POST + f"me, card, other = os.getpid(), {uuid(0)!r}, {uuid(1)!r}\n"
        "posted = [Posting(Reservation(me, card, 300 << 20)), "
        "Posting(Reservation(me, other, 20 << 20, 'waiting', me)), "
        "Posting(Reservation(me, other, 10 << 20, 'waiting', me, 2**52 - 1))]"
    )
    first, second = probe.snapshot().cards
    assert [(p.pid, p.share, p.memory) for p in first.reserved] == [(probe.pid, 300 * MIB, None)]
    assert ([p.share for p in second.waiting], first.waiting, second.reserved) == (
        [20 * MIB, 10 * MIB],
        (),
        (),
    )


def test_a_share_that_a_kernel_lends_to_its_worker_is_shown_once(machine, probe):
    probe.run(
        POST + f"me, card = os.getpid(), {uuid(0)!r}\n"
        "posted = [Posting(Reservation(me, card, 300 << 20)), "
        "Posting(Reservation(me, card, 300 << 20, owner=me))]"
    )
    assert [process.share for process in probe.snapshot().cards[0].reserved] == [300 * MIB]


def test_a_pid_that_is_not_ours_to_see_has_memory_and_no_owner(machine, probe):
    # This process exists, but has no driver loaded: the host's pid only happens to be the same.
    Driver(machine).others(0, {2**22 + 1: 1000, os.getpid(): 2000, 0: 300})
    card = probe.snapshot().cards[0]
    assert [process.memory for process in card.processes] == [2000 * MIB, 1000 * MIB]
    for process in card.processes:
        assert (process.user, process.command, process.started, process.kernel) == (None,) * 4
        assert "container" in process.unknown["user"]
    assert card.unattributed == 300 * MIB


def test_the_arguments_of_another_user_are_not_shown(machine, probe, tmp_path):
    (tmp_path / "k.notebook").write_text("a file of ours")
    arguments = ["--password=secret", "ipykernel_launcher", "-f", tmp_path / "k"]
    if os.getuid() == 0:
        then = "__import__('os').setuid(65534)"
        probe.run(
            "from tfalloc_magic.system import procfs; procfs.in_host_namespace = lambda: True"
        )
    else:  # Only root can start a process as another user, so the reader plays one.
        then = ""
        probe.run(f"os.getuid = lambda: {os.getuid() + 1}")
    label = "posted = Posting(Label(os.getpid(), 'kept', 0, waiting_for='process (x --secret)'))\n"
    with holder(machine, 100, then=POST + label + then, arguments=arguments) as started:
        process = on_gpu(probe)[started.pid]
    assert process.user
    assert process.command.startswith("python")
    assert " " not in process.command
    assert process.waiting_for == "unfinished work"
    assert process.notebook != "a file of ours"


def test_text_that_is_not_utf8_can_be_encoded(machine, probe):
    with holder(machine, 100, env={"JPY_SESSION_NAME": os.fsdecode(b"caf\xe9.ipynb")}) as process:
        assert on_gpu(probe)[process.pid].notebook == "caf?.ipynb"


@pytest.mark.core
def test_with_no_driver_kernels_are_found_with_their_host_memory(machine, probe, new_kernel):
    Driver(machine).unload()
    probe.snapshot()
    kernel = new_kernel(env={**machine.env, "JPY_SESSION_NAME": "a.ipynb"}, load=False)

    def listed():
        return next(p for p in probe.snapshot().host.processes if p.pid == kernel.pid)

    before = listed()
    kernel.ok(f"data = b'x' * {200 * MIB}")
    assert (before.role, before.notebook) == ("kernel", "a.ipynb")
    assert listed().host_memory - before.host_memory == pytest.approx(200 * MIB, rel=0.1)


def test_a_detached_program_belongs_to_the_kernel_that_started_it(machine, probe, new_kernel):
    env = {**machine.env, "JPY_SESSION_NAME": "/notebooks/a.ipynb"}
    kernel = new_kernel(env=env, load=False)
    source = f"{hold(100)}; __import__('time').sleep(120)"
    kernel.ok(f"open('train.py', 'w').write({source!r})")
    for launcher in ("nohup", "setsid"):  # The second leaves the kernel's session too.
        kernel.ok(f"__import__('os').system('{launcher} {sys.executable} train.py >/dev/null &')")
    found = wait_until(lambda: len(listed := on_gpu(probe)) == 2 and listed)
    try:
        assert {(p.role, p.kernel) for p in found.values()} == {("child", kernel.pid)}
        assert all(process.command.endswith("train.py") for process in found.values())
        # Jupyter would kill the kernel's whole group, and with it the first.
        os.kill(kernel.pid, signal.SIGKILL)
        kernel.manager.provisioner.process.wait()
        outlived = {(p.role, p.kernel, p.notebook) for p in on_gpu(probe).values()}
        assert outlived == {("child", None, "/notebooks/a.ipynb")}
    finally:
        for pid in found:
            os.kill(pid, signal.SIGKILL)
