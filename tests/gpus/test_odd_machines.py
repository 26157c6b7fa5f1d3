"""Old drivers, machines where NVML says little or nothing, and other packages named pynvml."""

import inspect

import psutil
import pynvml
import pytest

from tests.gpusim.driver import EXCLUSIVE, PROHIBITED, Driver, holder, uuid
from tests.support.kernels import environment
from tests.support.probe import Probe
from tfalloc_magic.system.units import GIB, MIB

PLANNING = """
from tfalloc_magic import TfallocError
from tfalloc_magic.settings import parse
from tfalloc_magic.shares.process import this_process
claims, hold = [], this_process.hold
def plan(line):
    try:
        claims.append(hold.claim_for_worker(parse(line), on_wait=print, cancelled=bool))
    except TfallocError as error:
        return str(error)
    return claims[-1].plan
"""


@pytest.fixture
def driver(machine):
    return Driver(machine)


def planner(probe):
    """Returns a function that reserves a worker's share, and gives its plan or the refusal."""
    probe.run(PLANNING)
    return lambda line: probe.eval(f"plan({line!r})")


@pytest.mark.parametrize("count", [1, 2, 3, 70])
def test_old_drivers_and_early_535_list_their_processes(driver, probe, count):
    held = {4194400 + number: 100 - number for number in range(count)}
    for change in (lambda: driver.version(440), lambda: driver.version(470), None):
        driver.recover()
        driver.others(0, held)
        change() if change else driver.entry_size(32)
        card = probe.eval("cards()").cards[0]
        assert {process.pid: process.memory // MIB for process in card.processes} == held
        assert (card.total, card.unattributed) == (16 * GIB, 0)


def test_a_gpu_whose_memory_is_the_hosts(new_machine):
    total = psutil.virtual_memory().total // GIB * GIB
    machine = new_machine(f"{total // MIB}:NVIDIA GB10")
    Driver(machine).integrate()
    with Probe(machine.env) as probe:
        (card,) = probe.snapshot().cards
        assert (card.integrated, card.total, card.used + card.free) == (True, total, total)
        assert 0 < card.free < psutil.virtual_memory().total
        plan = planner(probe)
        assert plan("frac=0.03125 headroom=16MB").share == total // 32
        assert f"has {total // MIB} MiB, less than" in plan("mem=5000GB")
        assert "already uses the host's memory" in plan("frac=2 unified=on")


def test_cuda_without_nvml_is_capped_and_not_called_the_cpu(driver, probe):
    driver.without_nvml()
    snapshot = probe.snapshot()
    assert [(c.uuid, c.total, c.free) for c in snapshot.cards] == [
        (uuid(0), 16 * GIB, None),
        (uuid(1), 24 * GIB, None),
    ]
    plan = planner(probe)("gpu=1 frac=0.25")
    assert (plan.mask, plan.share) == (uuid(1), 6 * GIB)
    assert "CPU" not in plan.describe() and "CUDA but no NVML" in plan.describe()
    assert probe.eval("memory_of([1])") is None
    probe.run("from tfalloc_magic.gpus import cuda")
    assert probe.eval("cuda.device_count()") is None, "CUDA has started, so a fork is unsafe"


def test_the_cpu_is_announced_only_with_the_failed_gpus_hidden(driver, probe):
    driver.lose(0)
    driver.lose(1)
    plan = planner(probe)("mem=2GB")
    assert plan.describe().startswith("Running on the CPU") and plan.mask == ""


def test_a_gpu_in_exclusive_process_mode_serves_one_process(machine, driver, probe):
    driver.compute_mode(EXCLUSIVE)
    plan = planner(probe)
    with holder(machine, 100, 1) as process:  # GPU 1 still has the most free memory.
        refusal = plan("gpu=1 mem=2GB")
        assert "exclusive-process mode" in refusal and f"pid {process.pid}" in refusal
        assert plan("gpu=auto").mask == uuid(0)
        assert "exclusive-process mode" in plan("gpu=auto"), "the first has not started yet"
    assert plan("gpu=auto").mask == uuid(1)


def test_an_mps_server_shares_an_exclusive_gpu_and_nobody_gets_a_prohibited_one(driver, probe):
    driver.compute_mode(EXCLUSIVE, 0)
    driver.compute_mode(PROHIBITED, 1)
    driver.others(0, {4194400: 30})
    driver.mps_server(4194400)
    plan = planner(probe)
    assert [plan("gpu=auto mem=2GB").mask for _ in range(2)] == [uuid(0)] * 2
    assert "lets no process use it" in plan("gpu=1 mem=2GB")


# What each package's module lacks, of the names that we use.
LACKS = {
    "pynvml-11.5.0": "NVMLLibraryMismatchError",
    "nvidia_ml_py3-7.352.0": "NVMLLibraryMismatchError nvmlMemory_v2 nvmlDeviceGetMigMode "
    "nvmlDeviceGetCudaComputeCapability nvmlDeviceGetMaxMigDeviceCount",
}


def with_other_bindings(machine, folder, package, source):
    """Returns a probe for which `package` has installed this source as pynvml."""
    name, version = package.split("-")
    (folder / "pynvml.py").write_text(source)
    (folder / f"{package}.dist-info").mkdir()
    (folder / f"{package}.dist-info/METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    return Probe({**machine.env, "PYTHONPATH": f"{folder}:{environment()['PYTHONPATH']}"})


@pytest.mark.parametrize("package", LACKS)
def test_an_older_package_named_pynvml_serves(new_machine, tmp_path, package):
    removal = "".join(f"\nglobals().pop({name!r}, None)" for name in LACKS[package].split())
    machine = new_machine("16384,40960:A100/10240")
    Driver(machine).others(0, {4194400: 30, 4194401: 20})
    source = inspect.getsource(pynvml) + removal
    with with_other_bindings(machine, tmp_path, package, source) as probe:
        whole, split = probe.snapshot().cards
    assert (whole.used, len(whole.processes), whole.unknown) == (50 * MIB, 2, {})
    if "py3" in package:
        assert "pip uninstall -y nvidia-ml-py3 && " in split.error
    else:
        assert (split.total, split.mig_index) == (10 * GIB, 0)


def test_a_pynvml_that_does_not_import_is_named_and_the_cap_still_holds(machine, tmp_path):
    with with_other_bindings(machine, tmp_path, "pynvml-8.0.4", "print 'Python 2'") as probe:
        plan = planner(probe)("gpu=0 mem=2GB")
        probe.run("from tfalloc_magic.doctor.examination import check_gpus")
        problem, gpus = probe.eval("list(check_gpus())")
    assert "pip uninstall -y pynvml" in problem.fix and not gpus.fix
    assert (plan.mask, plan.share) == (uuid(0), 2 * GIB)
    assert "The package pynvml 8.0.4 has replaced" in plan.note
    assert plan.note.endswith("-m pip install --force-reinstall nvidia-ml-py")
