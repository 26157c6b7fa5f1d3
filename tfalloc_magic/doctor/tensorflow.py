"""Checks TensorFlow, from what the probe has seen of it."""

import re
import signal
from collections.abc import Iterator

from tfalloc_magic.doctor.findings import Finding
from tfalloc_magic.doctor.probe_runner import ProbeResult
from tfalloc_magic.shares.limits import thread_failure_advice
from tfalloc_magic.units import format_duration

_REINSTALL = "install --force-reinstall tensorflow"


def check_cuda_version(probe: ProbeResult) -> Iterator[Finding]:
    """Checks that the driver supports the major version of CUDA that TensorFlow is built for."""
    built = re.match(r"\d+", str(probe.facts.get("cuda_version") or ""))
    # If the import failed, the log may still name the CUDA runtime that it looked for.
    built = built or re.search(r"(?<=libcudart\.so\.)\d+", probe.log)
    supported = probe.facts.get("driver_cuda") or 0  # 12050 stands for 12.5.
    if built and 0 < supported // 1000 < int(built[0]):
        yield Finding(
            f"Version mismatch: TensorFlow is built for CUDA {built[0]}, and the driver supports "
            f"only up to {supported // 1000}.{supported % 1000 // 10}.",
            f"Update the driver, or use a TensorFlow built for CUDA {supported // 1000} through "
            "python= or path=.",
        )


def check(probe: ProbeResult, has_gpu: bool) -> Iterator[Finding]:
    """Checks that TensorFlow imports, is built for CUDA and, if there is a GPU, sees it."""
    facts = probe.facts
    with_cuda = probe.pip(f"install 'tensorflow[and-cuda]=={facts.get('version')}'")
    if "import_error" in facts:
        yield _import_failure(probe)
        return
    if "version" in facts:
        yield Finding(f"TensorFlow {facts['version']} on Python {facts['python']}: {facts['home']}")
    if "gpus" not in facts:
        yield _early_end(probe)
        return
    if not facts["cuda_build"]:
        other = "tensorflow-cpu" if any("cpu" in name for name in facts["builds"]) else "tensorflow"
        fix = probe.pip(f"uninstall {other} && {with_cuda}")
        yield Finding("This is a CPU-only build of TensorFlow.", fix)
    elif facts["gpus"]:
        yield Finding(f"TensorFlow sees {facts['gpus']} GPU{'s' * (facts['gpus'] > 1)}.")
    elif has_gpu:
        named = re.findall(r"Could not load dynamic library '([^']+)'", probe.log)
        # TensorRT is not needed, and the driver's own library has its own check.
        optional = ("libnvinfer", "libcuda.")
        if missing := [name for name in dict.fromkeys(named) if not name.startswith(optional)]:
            yield Finding(
                f"TensorFlow cannot load {', '.join(missing)}, so it ignores the GPU.",
                f"{with_cuda}; or add the folder that has the libraries to LD_LIBRARY_PATH before "
                "Jupyter starts.",
            )
        elif not facts.get("cu_init") and "libcuda_error" not in facts:  # CUDA itself works.
            yield Finding(f"TensorFlow lists no GPU. Its log ends: {probe.log_ending()}", with_cuda)


def _import_failure(probe: ProbeResult) -> Finding:
    """Explains an exception from ``import tensorflow``."""
    facts = probe.facts
    error = " ".join(facts["import_error"].split())[:600]
    if facts["absent"] == "tensorflow":
        return Finding(
            f"TensorFlow is not installed for {probe.python}.",
            probe.pip("install 'tensorflow[and-cuda]'") + "; or name one with python= or path=.",
        )
    if facts["impostor"]:
        return Finding(
            f"'import tensorflow' finds {facts['impostor']}, which is not TensorFlow.",
            "Rename or remove it.",
        )
    if "GLIBC" in error:
        fix = "The system's C or C++ library is too old: use a conda environment or a container."
    elif re.search("numpy|protobuf|_ARRAY_API|descriptor", error + probe.log, re.IGNORECASE):
        install = probe.pip("install tensorflow")
        fix = f"NumPy or protobuf does not match it. {install} restores them."
    else:
        fix = probe.pip(_REINSTALL)
    return Finding(f"TensorFlow does not import: {error}", thread_failure_advice(error) or fix)


def _early_end(probe: ProbeResult) -> Finding:
    """Explains a probe that crashed or hung, by the last step that it reported."""
    step = "listing the devices" if "version" in probe.facts else "importing TensorFlow"
    step = step if {"cu_init", "libcuda_error"} & set(probe.facts) else "starting CUDA"
    if "python" not in probe.facts and probe.status is not None:
        return Finding(
            f"{probe.python} is not a working Python 3.10 or later: {probe.log_ending()}",
            "Name another with python=.",
        )
    if probe.status is None:
        return Finding(
            f"There was no answer within {format_duration(probe.timeout)}, while {step}.",
            "On a slow file system, try timeout=10m. If nvidia-smi hangs too, the driver is stuck.",
        )
    how = f"exited with status {probe.status}"
    if probe.status < 0:
        how = f"died of signal {-probe.status} ({signal.strsignal(-probe.status)})"
    if probe.status == -signal.SIGILL or "AVX instructions" in probe.log:
        fix = "This build needs CPU instructions (AVX) that this machine lacks. Use conda-forge's."
    else:
        fix = thread_failure_advice(probe.log) or probe.pip(_REINSTALL)
    return Finding(f"Python {how} while {step}. Its log ends: {probe.log_ending()}", fix)
