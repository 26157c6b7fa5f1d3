"""Real TensorFlow where the fault can be staged with it; otherwise a broken package in `path=`."""

import json
import shutil
import venv

import pytest

from tests.gpusim.driver import Driver
from tests.support.scripts import command

CPU_BUILD = """
from types import SimpleNamespace as Names
__version__ = "2.19.0"
sysconfig = Names(get_build_info=lambda: {"cuda_version": %r})
test = Names(is_built_with_cuda=lambda: %r)
config = Names(list_physical_devices=lambda kind: [])
"""
TORCH = """
from types import SimpleNamespace as Names
__version__, version, cuda = "2.0", Names(cuda=%r), Names(is_available=bool)
"""


@pytest.fixture
def doctor(tmp_path):
    def examine(env, *words, package=None, enabled=True, status=1):
        extensions = {"ServerApp": {"jpserver_extensions": {"tfalloc_magic": enabled}}}
        (tmp_path / "jupyter_server_config.json").write_text(json.dumps(extensions))
        if package is not None:
            (tmp_path / "site/tensorflow").mkdir(parents=True)
            (tmp_path / "site/tensorflow/__init__.py").write_text(package)
            words = (*words, "path=site")
        env = {**env, "JUPYTER_CONFIG_PATH": tmp_path}
        report = command("doctor", *words, env=env, cwd=tmp_path, status=status).stdout
        assert report.count("PROBLEM") == report.count("    fix: ")
        return report

    return examine


def test_a_healthy_machine(doctor, new_machine):
    machine = new_machine()
    report = doctor(machine.env, status=0)
    assert "TensorFlow sees 2 GPUs" in report and report.endswith("No problems found.\n")
    assert not list(machine.ledger.glob("[0-9]*"))


def test_the_missing_library_is_named(doctor, new_machine, tmp_path):
    env = new_machine().env
    libraries = env["LD_LIBRARY_PATH"].split(":")[0]
    shutil.copytree(libraries, tmp_path / "lib", ignore=shutil.ignore_patterns("libcusolver*"))
    report = doctor({**env, "LD_LIBRARY_PATH": tmp_path / "lib"})
    assert "cannot load libcusolver.so.11," in report and "tensorflow[and-cuda]==" in report


@pytest.mark.parametrize(
    ("fault", "finding"), [("unload", "driver is not loaded"), ("mismatch", "mismatched versions")]
)
def test_driver_faults(doctor, new_machine, fault, finding):
    machine = new_machine()
    getattr(Driver(machine), fault)()
    report = doctor(machine.env, package=CPU_BUILD % ("12.5", True))
    assert finding in report and "1 problem found" in report


@pytest.mark.parametrize(("mask", "finding"), [("", "is empty"), ("0,5", "'5' is no GPU")])
def test_masks(doctor, new_machine, mask, finding):
    assert finding in doctor(new_machine(CUDA_VISIBLE_DEVICES=mask).env, package="")


@pytest.mark.parametrize(
    ("package", "finding"),
    [
        (CPU_BUILD % (None, False), "CPU-only build"),
        (CPU_BUILD % ("13.0", True), "built for CUDA 13, and the driver supports only up to 12.5"),
        ("raise ImportError('numpy.core.multiarray failed')", "NumPy or protobuf"),
        ("len._tf_api_names = ()", "pip install 'numpy<2.6'"),
        ("import os; os.kill(os.getpid(), 4)", "AVX"),
        ("", "which is not TensorFlow"),
    ],
    ids=["cpu", "cuda", "numpy", "new numpy", "avx", "impostor"],
)
def test_builds(doctor, new_machine, package, finding):
    assert finding in doctor(new_machine().env, package=package)


@pytest.mark.parametrize(
    ("source", "finding"),
    [
        ("import os; os.kill(os.getpid(), 4)", "(Illegal instruction) while importing PyTorch"),
        ("", "torch.py, which is not PyTorch"),
        (TORCH % "13.0", "PyTorch is built for CUDA 13, and the driver supports only up to 12.5"),
        (TORCH % "12.1", "PyTorch finds no GPU"),
    ],
    ids=["crash", "impostor", "cuda", "blind"],
)
def test_another_framework_is_examined_alike(doctor, new_machine, tmp_path, source, finding):
    (tmp_path / "torch.py").write_text(source)
    assert finding in doctor(new_machine().env, package="")


def test_a_hang_is_bounded(doctor, new_machine):
    assert "no answer within" in doctor(
        new_machine().env, "timeout=1", package="import time; time.sleep(99)"
    )


def test_another_environment_and_a_disabled_extension(doctor, new_machine, tmp_path):
    venv.create(tmp_path / "env")
    report = doctor(new_machine().env, "python=env", enabled=False)
    assert f"{tmp_path}/env/bin/python -m pip install 'tensorflow[and-cuda]'" in report
    assert "jupyter server extension enable tfalloc_magic" in report


@pytest.mark.parametrize("loads", [True, False])
def test_the_defaults_and_whether_kernels_follow_them(doctor, new_machine, tmp_path, loads):
    (profile := tmp_path / "ipython/profile_default").mkdir(parents=True)
    line = 'c.InteractiveShellApp.extensions.append("tfalloc_magic")'
    (profile / "ipython_kernel_config.py").write_text(line * loads)
    env = new_machine(TFALLOC_DEFAULTS="mem=4GB suspend=5m", IPYTHONDIR=profile.parent).env
    report = doctor(env, package="")
    assert "Defaults: mem=4GiB suspend=5m (TFALLOC_DEFAULTS)" in report
    assert ("Kernels load the extension" in report) == loads == (line not in report)
    assert ("PROBLEM  Kernels do not load the extension" in report) != loads
