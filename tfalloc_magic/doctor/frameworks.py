"""Checks each framework other than TensorFlow that is installed, in a process of its own."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from tfalloc_magic.doctor.findings import Finding
from tfalloc_magic.doctor.probe_runner import ProbeResult, run_probe
from tfalloc_magic.settings import Settings
from tfalloc_magic.units import format_duration

_NAMES = {"torch": "PyTorch", "jax": "JAX", "cupy": "CuPy", "keras": "Keras"}
_JAX_FRACTIONS = ("XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION")


def installed(probe: ProbeResult) -> list[str]:
    """Returns the modules to check. Keras on TensorFlow is covered by TensorFlow's own checks."""
    found = [module for module in _NAMES if module in probe.facts.get("installed", ())]
    on_tensorflow = (os.environ.get("KERAS_BACKEND") or "tensorflow") == "tensorflow"
    has_tensorflow = probe.facts.get("absent") != "tensorflow"
    return [m for m in found if not (m == "keras" and on_tensorflow and has_tensorflow)]


def check(settings: Settings, first: ProbeResult, has_gpu: bool) -> Iterator[Finding]:
    """Checks that each imports and, if there is a GPU, can use it. `first` found the driver."""
    modules = installed(first)
    with ThreadPoolExecutor(len(_NAMES)) as pool:
        probes = list(pool.map(lambda m: run_probe(settings, "framework_probe.py", m), modules))
    driver = first.facts.get("driver_cuda", 0) // 1000  # 12050 stands for 12.5.
    works = has_gpu and first.facts.get("cu_init") == 0
    for module, probe in zip(modules, probes, strict=True):
        facts, name = probe.facts, _NAMES[module]
        if "version" in facts:
            backend = f", on {facts['backend']}" if "backend" in facts else ""
            yield Finding(f"{name} {facts['version']}{backend}: {facts['home']}")
        if "import_error" in facts or "finished" not in facts:
            yield _failure(module, probe)
        elif works and module != "keras":
            yield _check_gpu(module, probe, driver)


def _reinstall(module: str, probe: ProbeResult, cuda: int) -> str:
    """Returns how to install the build of a framework for this major version of CUDA."""
    if module == "torch":
        return f"Install a build for CUDA {cuda}, with the command that pytorch.org gives for it."
    if module == "jax":
        return probe.pip(f"install --upgrade 'jax[cuda{cuda}]'")
    builds = " ".join(probe.facts.get("builds") or ["cupy"])
    return f"{probe.pip(f'uninstall {builds}')} && {probe.pip(f'install cupy-cuda{cuda}x')}"


def _failure(module: str, probe: ProbeResult) -> Finding:
    """Explains an import that raised, crashed or hung."""
    name, fix = _NAMES[module], probe.pip(f"install --force-reinstall {module}")
    if module == "keras":
        fix = "Set KERAS_BACKEND to one that is installed: tensorflow, jax or torch."
    if error := probe.facts.get("import_error"):
        return Finding(f"{name} does not import: {error}", fix)
    if probe.status is None:
        late = f"{name} gave no answer within {format_duration(probe.timeout)}."
        return Finding(late, "On a slow file system, try timeout=10m.")
    return Finding(f"Python died while it checked {name}. Its log ends: {probe.log_ending()}", fix)


def _check_gpu(module: str, probe: ProbeResult, driver: int) -> Finding:
    """Checks that a framework which imports can use the GPU, given that CUDA itself can."""
    facts, name, fix = probe.facts, _NAMES[module], _reinstall(module, probe, driver)
    built = str(facts.get("cuda_version")).partition(".")[0]
    platforms = os.environ.get("JAX_PLATFORMS") or "cuda"
    if facts.get("cuda_build") is False:
        return Finding(f"This is a CPU-only build of {name}.", fix)
    if built.isdigit() and int(built) > driver:
        return Finding(
            f"Version mismatch: {name} is built for CUDA {built}, and the driver supports only "
            f"CUDA {driver}.",
            f"Update the driver. Or: {fix}",
        )
    if len(facts.get("builds", ())) > 1:
        return Finding(f"Several builds of {name} overwrite each other.", fix)
    if module == "jax" and all(map(os.environ.get, _JAX_FRACTIONS)):
        both = " and ".join(_JAX_FRACTIONS)
        return Finding(f"{both} are both set, so JAX runs on the CPU.", "Unset the first.")
    if module == "jax" and not {"cuda", "gpu"} & set(platforms.split(",")):
        return Finding(f"JAX_PLATFORMS={platforms} keeps JAX off the GPU.", "Unset it.")
    if "gpu_error" in facts or facts["gpus"] == 0:
        return Finding(f"{name} finds no GPU: {facts.get('gpu_error') or probe.log_ending()}", fix)
    if (count := facts["gpus"]) is None:
        return Finding(f"{name} loads its CUDA plugin.")
    return Finding(f"{name} sees {count} GPU{'s' * (count > 1)}.")
