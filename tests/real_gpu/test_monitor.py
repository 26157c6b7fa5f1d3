"""On a real GPU, the monitor's figures agree with nvidia-smi's."""

import json
import subprocess
import sys

import pytest

from tests.gpusim.driver import hold
from tests.support.kernels import environment
from tests.support.probe import Probe
from tfalloc_magic.system.units import MIB

pytestmark = pytest.mark.gpu


def nvidia_smi(query, fields):
    command = ["nvidia-smi", f"--query-{query}={fields}", "--format=csv,noheader,nounits"]
    lines = subprocess.check_output(command, text=True).splitlines()
    return [dict(zip(fields.split(","), line.split(", "), strict=True)) for line in lines]


@pytest.fixture
def holder():
    """Holds 2 GiB and a context."""
    with subprocess.Popen(
        [sys.executable, "-c", f"{hold(2048)}\nprint(flush=True)\n__import__('sys').stdin.read()"],
        env=environment({"JPY_SESSION_NAME": "/notebooks/holder.ipynb"}),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as process:
        assert process.stdout.readline()
        yield process


def test_the_gpus_agree_with_nvidia_smi(holder):
    memory = "memory.total,memory.reserved,memory.used,memory.free"
    sensors = "utilization.gpu,temperature.gpu,power.draw,enforced.power.limit"
    with Probe({}) as probe:
        snapshot = probe.snapshot()
    rows = nvidia_smi("gpu", f"index,uuid,name,driver_version,{memory},{sensors}")
    assert len(snapshot.cards) == len(rows)
    for card, row in zip(snapshot.cards, rows, strict=True):
        assert [str(card.index), card.uuid, card.name, snapshot.driver] == list(row.values())[:4]
        usable = int(row["memory.total"]) - int(row["memory.reserved"])
        assert card.total / MIB == pytest.approx(usable, abs=2)
        assert card.used / MIB == pytest.approx(int(row["memory.used"]), abs=2)
        assert card.free / MIB == pytest.approx(int(row["memory.free"]), abs=2)
        # The sensors move between the two readings.
        assert card.utilization == pytest.approx(int(row["utilization.gpu"]), abs=30)
        assert card.temperature == pytest.approx(int(row["temperature.gpu"]), abs=3)
        assert card.power == pytest.approx(float(row["power.draw"]), rel=0.5)
        assert card.power_limit == pytest.approx(float(row["enforced.power.limit"]), abs=1)


def test_the_processes_agree_with_nvidia_smi_and_have_their_notebook(holder):
    status = [sys.executable, "-m", "tfalloc_magic", "status", "--json"]
    cards = json.loads(subprocess.check_output(status, env=environment()))["cards"]
    ours = {process["pid"]: process for card in cards for process in card["processes"]}
    theirs = {
        int(row["pid"]): int(row["used_memory"])
        for row in nvidia_smi("compute-apps", "pid,used_memory")
    }
    assert {pid: ours[pid]["memory"] / MIB for pid in theirs} == pytest.approx(theirs, abs=1)
    if holder.pid in theirs:
        assert ours[holder.pid]["notebook"] == "/notebooks/holder.ipynb"
        assert 2048 < theirs[holder.pid] < 2048 + 1024
    else:  # In this container the driver gives the host's pids, or none.
        assert not any(process["user"] for process in ours.values())
        assert sum(card["used"] for card in cards) > 2048 * MIB
