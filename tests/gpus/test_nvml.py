import pytest

from tests.gpusim.driver import NO_PERMISSION, Driver, holder, slice_id, uuid
from tests.support.probe import Probe
from tfalloc_magic.system.units import GIB, MIB

FUNCTION_NOT_FOUND = 13


@pytest.fixture
def machine(new_machine):
    return new_machine("6144:Small,24576:Large")


@pytest.fixture
def driver(machine):
    return Driver(machine)


def test_a_gpu_has_its_memory_sensors_and_processes(machine, driver, probe):
    driver.load(1, 80)
    with holder(machine, 100, 1) as small, holder(machine, 2000, 1) as large:
        snapshot = probe.snapshot()
    empty, card = snapshot.cards
    assert (snapshot.error, snapshot.driver) == (None, "555.42.06")
    assert (empty.name, empty.total, empty.used, empty.processes) == ("Small", 6 * GIB, 0, ())
    assert (card.index, card.uuid, card.compute_capability) == (1, uuid(1), (8, 0))
    assert (card.used, card.free, card.unattributed) == (3100 * MIB, 21476 * MIB, 0)
    assert (card.utilization, card.temperature, card.power, card.power_limit) == (80, 70, 210, 250)
    held = [(process.pid, process.memory) for process in card.processes]
    assert held == [(large.pid, 2500 * MIB), (small.pid, 600 * MIB)]


def test_a_name_that_is_not_utf_8_is_read_as_far_as_it_can_be(new_machine):
    with Probe(new_machine("1024:RTX\udcf8").env) as probe:
        assert probe.snapshot().cards[0].name == "RTX\ufffd"


def test_a_gpu_in_mig_mode_appears_as_its_slices(new_machine):
    machine = new_machine("40960:A100/10240/20480,6144")
    second = uuid(slice_id(0, 1))
    with (
        Probe(machine.env) as probe,
        holder(machine, 100, env={"CUDA_VISIBLE_DEVICES": second}) as process,
    ):
        cards = probe.snapshot().cards
    layout = [(card.index, card.mig_index, card.total // GIB, card.used // MIB) for card in cards]
    assert layout == [(0, 0, 10, 0), (0, 1, 20, 600), (1, None, 6, 0)]
    assert (cards[1].uuid, cards[1].processes[0].pid) == (second, process.pid)
    assert (cards[1].temperature, cards[1].compute_capability) == (30, (8, 0))
    assert cards[1].utilization is None
    assert "MIG" in cards[1].unknown["utilization"]


@pytest.mark.parametrize(
    ("function", "field"),
    [
        ("nvmlDeviceGetPowerUsage", "power"),
        ("nvmlDeviceGetTemperature", "temperature"),
        ("nvmlDeviceGetUtilization", "utilization"),
        ("nvmlDeviceGetMemoryInfo", "used"),
    ],
)
def test_a_field_with_no_figure_is_none_with_a_reason(driver, probe, function, field):
    driver.fail(function, card=0)
    first, second = probe.snapshot().cards
    assert getattr(first, field) is None
    assert first.unknown[field] == "not supported by this GPU"
    assert (first.error, first.power_limit) == (None, 250)
    assert getattr(second, field) is not None


def test_a_process_list_that_is_refused_leaves_the_memory_unattributed(machine, driver, probe):
    driver.fail("nvmlDeviceGetComputeRunningProcesses", NO_PERMISSION)
    with holder(machine, 100):
        card = probe.snapshot().cards[0]
    assert (card.processes, card.unattributed) == ((), 600 * MIB)
    assert "permission" in card.unknown["processes"]


def test_a_process_with_no_figure_is_none_and_not_a_huge_number(machine, driver, probe):
    driver.hide_process_memory()
    with holder(machine, 100) as process:
        card = probe.snapshot().cards[0]
    assert [(p.pid, p.memory) for p in card.processes] == [(process.pid, None)]
    assert "WSL" in card.processes[0].unknown["memory"]
    assert card.unattributed == 600 * MIB


def test_an_old_driver_is_asked_in_its_own_terms(machine, driver, probe):
    driver.fail("nvmlDeviceGetMemoryInfo_v2", FUNCTION_NOT_FOUND)
    driver.fail("nvmlDeviceGetMPSComputeRunningProcesses", FUNCTION_NOT_FOUND)
    with holder(machine, 100):
        card = probe.snapshot().cards[0]
    assert (card.total, card.used, card.processes[0].memory) == (6 * GIB, 600 * MIB, 600 * MIB)


def test_a_pid_that_is_listed_twice_is_not_summed(machine, probe):
    (machine.ledger / "others.0").write_text(f"4194400 {GIB}\n4194400 {GIB}\n")
    assert [process.memory for process in probe.snapshot().cards[0].processes] == [GIB]


@pytest.mark.parametrize("seen_before", [False, True])
def test_a_lost_gpu_does_not_hide_the_others(driver, probe, seen_before):
    if seen_before:
        probe.snapshot()
    driver.lose(0)
    lost, other = probe.snapshot().cards
    assert "lost" in lost.error
    assert (lost.index, lost.used, lost.uuid) == (0, None, uuid(0) if seen_before else "")
    assert (other.error, other.free) == (None, 24 * GIB)
    driver.recover()
    assert probe.snapshot().cards[0].name == "Small"


@pytest.mark.parametrize(("fault", "words"), [("unload", "not loaded"), ("mismatch", "mismatched")])
def test_an_outage_is_explained_and_ends(driver, probe, fault, words):
    for _ in range(2):  # At the first use, and again once NVML is open.
        getattr(driver, fault)()
        snapshot = probe.snapshot()
        assert snapshot.cards == ()
        assert words in snapshot.error
        driver.recover()
        assert len(probe.snapshot().cards) == 2


def test_a_missing_library_is_explained(machine, tmp_path):
    (tmp_path / "libnvidia-ml.so.1").write_text("This hides the real one, and does not load.")
    with Probe({**machine.env, "LD_LIBRARY_PATH": tmp_path}) as probe:
        assert "No NVIDIA driver is installed" in probe.snapshot().error


def test_other_code_may_shut_nvml_down(probe):
    probe.snapshot()
    probe.run("import pynvml; pynvml.nvmlShutdown()")
    assert len(probe.snapshot().cards) == 2


def test_a_child_forked_during_a_query_can_ask_too(probe):
    probe.run(
        "from tfalloc_magic.gpus import nvml\n"
        "with nvml._gateway._lock:\n"
        "    child = os.fork()\n"
        "    if not child:\n"
        "        __import__('signal').alarm(30)\n"
        "        os._exit(len(cards().cards))"
    )
    assert probe.eval("os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])") == 2
