import os

import pytest

from tests.gpusim.driver import Driver, holder
from tfalloc_magic.system.units import MIB

NO_SUCH_PID = 2**22 + 1


def test_a_snapshot_is_public_and_loads_no_tensorflow_and_no_cuda(probe):
    assert len(probe.eval("__import__('tfalloc_magic').snapshot()").cards) == 2
    assert not probe.eval("'tensorflow' in sys.modules")
    assert not probe.eval("'libcuda' in open('/proc/self/maps').read()")


def test_memory_of_sums_the_given_processes_over_all_gpus(machine, probe):
    with holder(machine, 100) as a, holder(machine, 200, 1) as b, holder(machine, 400):
        assert probe.eval(f"memory_of([{a.pid}, {b.pid}])") == 1300 * MIB
        assert probe.eval(f"memory_of([{os.getpid()}])") == 0
        Driver(machine).hide_process_memory()
        assert probe.eval(f"memory_of([{a.pid}])") is None


@pytest.mark.parametrize("listed", [NO_SUCH_PID, 0], ids=["the host's pids", "no pids"])
def test_memory_of_is_unknown_where_the_driver_lists_none_of_our_pids(machine, probe, listed):
    Driver(machine).others(0, {listed: 1000})
    assert probe.eval(f"memory_of([{os.getpid()}])") is None


def test_memory_of_is_unknown_with_no_driver(machine, probe):
    Driver(machine).unload()
    assert probe.eval(f"memory_of([{os.getpid()}])") is None


def test_threads_may_sample_at_once(machine, probe):
    probe.run("from concurrent.futures import ThreadPoolExecutor")
    with holder(machine, 100) as process:
        taken = probe.eval("list(ThreadPoolExecutor(8).map(lambda _: snapshot(), range(64)))")
    seen = {tuple((p.pid, p.memory, bool(p.user)) for p in s.cards[0].processes) for s in taken}
    assert seen == {((process.pid, 600 * MIB, True),)}


def test_hundreds_of_processes_are_all_listed(machine, probe):
    Driver(machine).others(1, {NO_SUCH_PID + n: 10 for n in range(500)})
    card = probe.snapshot().cards[1]
    assert (len(card.processes), card.used, card.unattributed) == (500, 5000 * MIB, 0)
