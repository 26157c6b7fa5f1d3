import json
import signal
import subprocess
import sys

import pexpect
import pytest

from tests.gpusim.driver import Driver, holder
from tests.support.kernels import environment, wait_until
from tfalloc_magic.system.units import MIB

STATUS = [sys.executable, "-m", "tfalloc_magic", "status"]


@pytest.fixture
def machine(new_machine):
    return new_machine()


def status(machine, *flags, **variables):
    env = environment({**machine.env, **variables})
    return subprocess.check_output([*STATUS, *flags], env=env, text=True)


def watch(machine, *flags):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([*STATUS, "--watch", *flags], env=environment(machine.env), **pipes)


@pytest.mark.core
def test_status_names_the_notebook(machine):
    with holder(machine, 300, 1, env={"JPY_SESSION_NAME": "/a/train.ipynb"}) as process:
        lines = [line.split() for line in status(machine).splitlines()]
    row = next(words for words in lines if str(process.pid) in words)
    assert row[:5] == ["GPU", "1", "train.ipynb", "800", "MiB"]


def test_status_survives_a_terminal_that_knows_only_ascii(machine):
    with holder(machine, 7692, env={"JPY_SESSION_NAME": "模型.ipynb"}):
        shown = status(machine, PYTHONIOENCODING="ascii")
    assert "##########..........  8 GiB of 16 GiB" in shown
    assert "??.ipynb" in shown


def test_with_no_driver_status_says_why_and_succeeds(machine):
    Driver(machine).mismatch()
    assert "mismatched versions" in status(machine)


def test_json_has_bytes_and_null_for_unknown(machine):
    Driver(machine).fail("nvmlDeviceGetPowerUsage")
    Driver(machine).others(0, {0: 100})
    with holder(machine, 300) as process:
        card = json.loads(status(machine, "--json"))["cards"][0]
    assert (card["used"], card["unattributed"], card["power"]) == (900 * MIB, 100 * MIB, None)
    assert card["unknown"] == {"power": "not supported by this GPU"}
    assert [(p["pid"], p["memory"]) for p in card["processes"]] == [(process.pid, 800 * MIB)]


def test_watching_json_gives_a_line_for_each_sample_until_ctrl_c(machine):
    with watch(machine, "--json") as watcher:
        assert json.loads(watcher.stdout.readline())["cards"][0]["used"] == 0
        with holder(machine, 300):
            assert any(json.loads(line)["cards"][0]["used"] == 800 * MIB for line in watcher.stdout)
        watcher.send_signal(signal.SIGINT)
        assert (watcher.communicate()[1], watcher.returncode) == (b"", 0)


def test_watching_ends_quietly_when_the_reader_leaves(machine):
    with watch(machine) as watcher:
        assert watcher.stdout.readline().startswith(b"GPU 0")
        watcher.stdout.close()
        assert (watcher.stderr.read(), watcher.wait()) == (b"", 0)


def test_watching_in_a_terminal_redraws_and_restores_the_screen(machine):
    env = environment({**machine.env, "TERM": "xterm"})
    with pexpect.spawn(STATUS[0], [*STATUS[1:], "--watch"], env=env, timeout=60) as terminal:
        terminal.expect_exact("\x1b[?1049h")
        terminal.expect_exact("0 MiB of 16 GiB")
        with holder(machine, 300):
            terminal.expect_exact("800 MiB of 16 GiB")
        terminal.sendintr()
        terminal.expect_exact("\x1b[?1049l")
        terminal.expect(pexpect.EOF)
        assert terminal.wait() == 0


def test_by_user_remembers_since_when_a_script_has_been_idle(machine):
    def totals():
        (user,) = json.loads(status(machine, "--by-user", "--json"))["users"]
        return user["idle_since"] and user

    Driver(machine).load(0, 1)
    with holder(machine, 300) as process:
        first = wait_until(totals)
        assert (first["held"], first["idle"], first["idle_pid"]) == (800 * MIB,) * 2 + (
            process.pid,
        )
        assert totals()["idle_since"] == first["idle_since"]
        assert f"(pid {process.pid})" in status(machine, "--by-user")
