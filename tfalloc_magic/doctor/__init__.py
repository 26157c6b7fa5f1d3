"""Finds out why TensorFlow does not see the GPU or will not import, and says how to fix it."""

from __future__ import annotations

import json
import os
import re
import shlex
import signal
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tfalloc_magic.errors import SettingsError
from tfalloc_magic.settings import Settings, defaults
from tfalloc_magic.shares import environment, limits, reservations
from tfalloc_magic.shares.gpu_choice import given_cards, label
from tfalloc_magic.units import format_duration, format_size

TAKES = ("python", "path", "timeout")
_TIMEOUT = 180.0
_MARK = "tfalloc-probe "
_CU_FAULTS = {
    802: "The system is not ready: on a machine with NVSwitch, start nvidia-fabricmanager.",
    803: "The driver and libcuda have mismatched versions. Reboot, or reload the driver.",
    804: "Remove the cuda-compat folder from LD_LIBRARY_PATH: this GPU does not support it.",
    34: "A stub of libcuda was loaded. Remove the stubs folder from LD_LIBRARY_PATH.",
}


@dataclass(frozen=True)
class Finding:
    text: str
    fix: str = ""
    """Empty if all is well."""


@dataclass(frozen=True)
class _Probe:
    python: str
    facts: dict[str, Any]
    log: str
    status: int | None
    """``None`` if it ran out of time."""

    def install(self, what: str) -> str:
        return f"{shlex.quote(self.python)} -m pip install {what}"


def report(settings: Settings) -> str:
    """Of the settings, only those in TAKES matter."""
    return render(examine(settings.pick(TAKES)))


def render(findings: list[Finding]) -> str:
    lines = [
        f"PROBLEM  {finding.text}\n    fix: {finding.fix}"
        if finding.fix
        else f"ok       {finding.text}"
        for finding in findings
    ]
    count = sum(bool(finding.fix) for finding in findings)
    return "\n".join([*lines, f"{count or 'No'} problem{'' if count == 1 else 's'} found."])


def examine(settings: Settings) -> list[Finding]:
    settings.only(TAKES, "doctor")
    findings = []
    try:
        settings = settings.over(defaults().pick(("python", "path")))
    except SettingsError as error:
        findings.append(Finding(str(error), "Correct the variable, or ask your administrator to."))
    findings += _cards()
    has_cards = not any(finding.fix for finding in findings[-1:])
    probe = _probe(settings)
    if has_cards:
        findings += _cuda(probe)
    findings += _tensorflow(probe, has_cards, settings.timeout or _TIMEOUT)
    if warning := limits.nproc_warning():
        problem, _, remedy = warning.partition(". ")
        findings.append(Finding(f"{problem}.", remedy))
    else:
        findings.append(Finding("ulimit -u leaves room for TensorFlow's threads."))
    return findings + list(_jupyter())


def _probe(settings: Settings) -> _Probe:
    python = environment.find_python(settings.python) if settings.python else sys.executable
    variables = environment.worker_environment()
    variables |= {environment.LOG_LEVEL: "0", "TF_CPP_VMODULE": "dso_loader=1"}
    if settings.path:
        folders = [environment.find_site(settings.path), variables.get("PYTHONPATH")]
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    # With -c the working folder comes first on sys.path, as it does in a notebook.
    source = Path(__file__).with_name("probe.py").read_text()
    try:
        done = subprocess.run(
            [python, "-c", source],
            env=variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=settings.timeout or _TIMEOUT,
        )
        stdout, stderr, status = done.stdout, done.stderr, done.returncode
    except subprocess.TimeoutExpired as late:
        return _read_probe(python, late.stdout or b"", late.stderr or b"", None)
    except OSError as error:
        raise SettingsError(f"{python} cannot be run: {error.strerror}.") from None
    return _read_probe(python, stdout, stderr, status)


def _read_probe(python: str, stdout: bytes, stderr: bytes, status: int | None) -> _Probe:
    facts: dict[str, Any] = {}
    for line in stdout.decode(errors="replace").splitlines():
        if line.startswith(_MARK) and line.endswith("}"):
            facts |= json.loads(line.removeprefix(_MARK))
    return _Probe(python, facts, stderr.decode(errors="replace"), status)


def _cards() -> Iterator[Finding]:
    """The last finding says whether this process has a GPU."""
    machine = reservations.survey()
    snapshot, mask = machine.snapshot, machine.mask
    if snapshot.error or not snapshot.cards:
        problem, _, remedy = (snapshot.error or "The driver finds no GPU.").partition(". ")
        install = (
            "If this machine has a GPU, install NVIDIA's driver; start a container with --gpus "
            "all. On a cluster's login node, run cells with on=slurm."
        )
        yield Finding(f"{problem.rstrip('.')}.", remedy or install)
        return
    for card in snapshot.cards:
        if card.error:
            yield Finding(f"{label(card)}: {card.error}", "Ask an administrator to reset the GPU.")
    given = given_cards(snapshot, mask)
    count = len({card.index for card in snapshot.cards})
    fix = (
        f"Unset it, or list GPUs from 0 to {count - 1}. In a Slurm job, ask for one with --gpus=1."
    )
    if not given:
        what = "is empty, which" if not (mask or "").strip() else f"is {mask!r}, which"
        yield Finding(f"CUDA_VISIBLE_DEVICES {what} hides every GPU.", fix)
        return
    if mask and len(given) < len(entries := mask.rstrip(", ").split(",")):
        bad = entries[len(given)].strip()
        yield Finding(f"CUDA_VISIBLE_DEVICES={mask}: {bad!r} is no GPU, and ends the list.", fix)
    cards = [
        f"{label(card)} ({card.name}"
        + (f", {format_size(card.free)} free)" if card.free is not None else ")")
        for cards in given.values()
        for card in cards
    ]
    yield Finding(f"Driver {snapshot.driver or 'found'}; this process may use {', '.join(cards)}.")


def _cuda(probe: _Probe) -> Iterator[Finding]:
    facts = probe.facts
    if "libcuda_error" in facts:
        yield Finding(
            f"The driver's CUDA library does not load: {facts['libcuda_error']}",
            "Install the driver's libcuda package. In a container, set "
            "NVIDIA_DRIVER_CAPABILITIES=compute,utility.",
        )
    elif code := facts.get("cu_init"):
        usual = "Check access to /dev/nvidia*; after a suspend, reload the nvidia_uvm module."
        yield Finding(f"CUDA does not start (cuInit returns {code}).", _CU_FAULTS.get(code, usual))
    built = re.match(r"\d+", str(facts.get("cuda_version") or ""))
    built = built or re.search(r"(?<=libcudart\.so\.)\d+", probe.log)
    supported = facts.get("driver_cuda") or 0
    if built and 0 < supported // 1000 < int(built[0]):
        yield Finding(
            f"Version mismatch: TensorFlow is built for CUDA {built[0]}, and the driver supports "
            f"only up to {supported // 1000}.{supported % 1000 // 10}.",
            f"Update the driver, or use a TensorFlow built for CUDA {supported // 1000} through "
            "python= or path=.",
        )


def _tensorflow(probe: _Probe, has_cards: bool, timeout: float) -> Iterator[Finding]:
    facts = probe.facts
    with_cuda = probe.install(f"'tensorflow[and-cuda]=={facts.get('version')}'")
    if "import_error" in facts:
        yield _import_failure(probe)
        return
    if "version" in facts:
        yield Finding(f"TensorFlow {facts['version']} on Python {facts['python']}: {facts['home']}")
    if "gpus" not in facts:
        yield _death(probe, timeout)
        return
    if not facts["cuda_build"]:
        other = "tensorflow-cpu" if any("cpu" in name for name in facts["builds"]) else "tensorflow"
        yield Finding(
            "This is a CPU-only build of TensorFlow.",
            f"{shlex.quote(probe.python)} -m pip uninstall {other} && {with_cuda}",
        )
    elif facts["gpus"]:
        yield Finding(f"TensorFlow sees {facts['gpus']} GPU{'s' * (facts['gpus'] > 1)}.")
    elif has_cards:
        named = re.findall(r"Could not load dynamic library '([^']+)'", probe.log)
        optional = ("libnvinfer", "libcuda.")
        if missing := [name for name in dict.fromkeys(named) if not name.startswith(optional)]:
            yield Finding(
                f"TensorFlow cannot load {', '.join(missing)}, so it ignores the GPU.",
                f"{with_cuda}; or add the folder that has the libraries to LD_LIBRARY_PATH before "
                "Jupyter starts.",
            )
        elif not facts.get("cu_init") and "libcuda_error" not in facts:
            yield Finding(f"TensorFlow lists no GPU. Its log ends: {_ending(probe)}", with_cuda)


def _import_failure(probe: _Probe) -> Finding:
    facts = probe.facts
    error = " ".join(facts["import_error"].split())[:600]
    if facts["absent"] == "tensorflow":
        return Finding(
            f"TensorFlow is not installed for {probe.python}.",
            probe.install("'tensorflow[and-cuda]'") + "; or name one with python= or path=.",
        )
    if facts["impostor"]:
        return Finding(
            f"'import tensorflow' finds {facts['impostor']}, which is not TensorFlow.",
            "Rename or remove it.",
        )
    if "GLIBC" in error:
        fix = "The system's C or C++ library is too old: use a conda environment or a container."
    elif re.search("numpy|protobuf|_ARRAY_API|descriptor", error + probe.log, re.IGNORECASE):
        fix = f"NumPy or protobuf does not match it. {probe.install('tensorflow')} restores them."
    else:
        fix = probe.install("--force-reinstall tensorflow")
    return Finding(
        f"TensorFlow does not import: {error}", limits.thread_failure_advice(error) or fix
    )


def _death(probe: _Probe, timeout: float) -> Finding:
    step = "listing the devices" if "version" in probe.facts else "importing TensorFlow"
    step = step if {"cu_init", "libcuda_error"} & set(probe.facts) else "starting CUDA"
    if "python" not in probe.facts and probe.status is not None:
        return Finding(
            f"{probe.python} is not a working Python 3.10 or later: {_ending(probe)}",
            "Name another with python=.",
        )
    if probe.status is None:
        return Finding(
            f"There was no answer within {format_duration(timeout)}, while {step}.",
            "On a slow file system, try timeout=10m. If nvidia-smi hangs too, the driver is stuck.",
        )
    how = f"exited with status {probe.status}"
    if probe.status < 0:
        how = f"died of signal {-probe.status} ({signal.strsignal(-probe.status)})"
    if probe.status == -signal.SIGILL or "AVX instructions" in probe.log:
        fix = "This build needs CPU instructions (AVX) that this machine lacks. Use conda-forge's."
    else:
        fix = limits.thread_failure_advice(probe.log) or probe.install(
            "--force-reinstall tensorflow"
        )
    return Finding(f"Python {how} while {step}. Its log ends: {_ending(probe)}", fix)


def _ending(probe: _Probe) -> str:
    return " | ".join(line[:300] for line in probe.log.strip().splitlines()[-3:]) or "(nothing)"


def _jupyter() -> Iterator[Finding]:
    """From the configuration on disk. A server in another environment has its own."""
    try:
        from jupyter_core.paths import jupyter_config_path
        from jupyter_server.config_manager import BaseJSONConfigManager
    except ImportError:
        return

    def setting(section: str, folder: str, *keys: str) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        for root in reversed(jupyter_config_path()):
            try:
                value = BaseJSONConfigManager(config_dir=os.path.join(root, folder)).get(section)
                for key in keys:
                    value = value.get(key, {})
                merged |= value if isinstance(value, dict) else dict.fromkeys(value, True)
            except (OSError, ValueError, AttributeError, TypeError):
                continue
        return merged

    server = setting("jupyter_server_config", "", "ServerApp", "jpserver_extensions")
    states = [on for name, on in server.items() if name.split(".")[0] == "tfalloc_magic"]
    if states and all(states):
        yield Finding("The server extension is enabled.")
    else:
        yield Finding(
            f"The server extension is {'disabled' if states else 'not enabled'}, so the sidebar "
            "has no data.",
            "jupyter server extension enable tfalloc_magic, then restart the server.",
        )
    if setting("page_config", "labconfig", "disabledExtensions").get("tfalloc-magic"):
        yield Finding("The sidebar is disabled.", "jupyter labextension enable tfalloc-magic")
