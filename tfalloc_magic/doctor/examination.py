"""Runs the doctor's checks, in order: the driver, each framework, ulimit, Jupyter and the defaults.

Each check yields findings. A probe is one run of probe.py in the interpreter under examination: the
first for TensorFlow, and one more for each other framework that is installed.
"""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tfalloc_magic.errors import SettingsError
from tfalloc_magic.settings import Scope, Settings
from tfalloc_magic.shares import defaults, environment, limits
from tfalloc_magic.shares.limits import thread_failure_advice
from tfalloc_magic.shares.machine import read_machine
from tfalloc_magic.shares.plan import label
from tfalloc_magic.shares.planner import given_cards
from tfalloc_magic.system.units import format_duration, format_size


@dataclass(frozen=True)
class Finding:
    """The result of one check."""

    text: str
    fix: str = ""
    """What to do about it. Empty if all is well."""

    def __str__(self) -> str:
        return f"PROBLEM  {self.text}\n    fix: {self.fix}" if self.fix else f"ok       {self.text}"


def render(findings: list[Finding]) -> str:
    """Returns the report: each finding, and then the number of problems."""
    count = sum(bool(finding.fix) for finding in findings)
    summary = f"{count or 'No'} problem{'' if count == 1 else 's'} found."
    return "\n".join([*map(str, findings), summary])


_NAMES = {
    "tensorflow": "TensorFlow", "torch": "PyTorch", "jax": "JAX", "cupy": "CuPy", "keras": "Keras"
}  # fmt: skip
_TIMEOUT = 180.0
_PREFIX = "tfalloc-probe "
"""The start of the probe's own lines, among whatever the libraries print."""


@dataclass
class ProbeResult:
    """What one run of the probe has shown."""

    module: str
    """The framework that it has imported."""
    python: str
    timeout: float
    facts: dict[str, Any]
    """All that it reported. The facts of a step that it did not finish are absent."""
    log: str
    """Its standard error."""
    status: int | None
    """Its exit status, or None if it ran out of time."""

    @property
    def name(self) -> str:
        return _NAMES[self.module]

    def pip(self, arguments: str) -> str:
        """Returns the command that runs pip in the examined environment."""
        return f"{shlex.quote(self.python)} -m pip {arguments}"

    def log_ending(self) -> str:
        """Returns the last three lines of the log as one."""
        return " | ".join(line[:300] for line in self.log.strip().splitlines()[-3:]) or "(nothing)"


def _run_probe(settings: Settings, module: str) -> ProbeResult:
    """Runs a probe in the environment that a worker with these settings would have."""
    python = environment.find_python(settings.python) if settings.python else sys.executable
    timeout = settings.timeout or _TIMEOUT
    variables = environment.worker_environment()
    # TensorFlow names the libraries that it cannot load only in its loader's verbose log.
    variables |= {environment.LOG_LEVEL: "0", "TF_CPP_VMODULE": "dso_loader=1"}
    if settings.path:
        folders = [environment.find_site(settings.path), variables.get("PYTHONPATH")]
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    # With -c the working folder comes first on sys.path, as it does in a notebook.
    command = [python, "-c", Path(__file__).with_name("probe.py").read_text(), module]
    try:
        done = subprocess.run(
            command, env=variables, stdin=subprocess.DEVNULL, capture_output=True, timeout=timeout
        )
        stdout, stderr, status = done.stdout, done.stderr, done.returncode
    except subprocess.TimeoutExpired as late:
        stdout, stderr, status = late.stdout or b"", late.stderr or b"", None
    except OSError as error:
        raise SettingsError(f"{python} cannot be run: {error.strerror}.") from None
    facts: dict[str, Any] = {}
    for line in stdout.decode(errors="replace").splitlines():
        if line.startswith(_PREFIX) and line.endswith("}"):  # A crash may cut the last one short.
            facts |= json.loads(line.removeprefix(_PREFIX))
    return ProbeResult(module, python, timeout, facts, stderr.decode(errors="replace"), status)


def report(settings: Settings) -> str:
    """Returns the report for a kernel's settings, ignoring those that the doctor does not take."""
    return render(examine(settings.pick(Scope.DOCTOR.keys)))


def examine(settings: Settings) -> list[Finding]:
    """Runs every check. Refuses a setting that the doctor does not take."""
    settings.only(Scope.DOCTOR.keys, "doctor")
    site = defaults.read()
    # A default `timeout` is meant for jobs, and not for the doctor.
    settings = settings.over(site.settings.pick(("python", "path")))
    findings = list(check_gpus())
    has_gpu = not findings[-1].fix
    first = _run_probe(settings, "tensorflow")
    with ThreadPoolExecutor() as pool:
        probes = [first, *pool.map(lambda module: _run_probe(settings, module), _others(first))]
    if has_gpu:
        findings += _check_cuda(first)
    if first.facts.get("absent") and any(probe.module != "keras" for probe in probes[1:]):
        findings.append(Finding("TensorFlow is not installed, and no other framework needs it."))
        probes.remove(first)
    for probe in probes:
        findings += _check_framework(probe, has_gpu)
    return [*findings, _check_ulimit(), *_check_jupyter(), *_check_defaults(site, settings)]


def _check_ulimit() -> Finding:
    if warning := limits.nproc_warning():
        problem, _, remedy = warning.partition(". ")
        return Finding(f"{problem}.", remedy)
    return Finding("ulimit -u leaves room for TensorFlow's threads.")


# The driver and this process's GPUs, whatever the framework.

_CUDA_FIXES = {
    802: "The system is not ready: on a machine with NVSwitch, start nvidia-fabricmanager.",
    803: "The driver and libcuda have mismatched versions. Reboot, or reload the driver.",
    804: "Remove the cuda-compat folder from LD_LIBRARY_PATH: this GPU does not support it.",
    34: "A stub of libcuda was loaded. Remove the stubs folder from LD_LIBRARY_PATH.",
}
"""The fix for each code that cuInit is known to fail with."""


def check_gpus() -> Iterator[Finding]:
    """Checks the driver, each GPU and CUDA_VISIBLE_DEVICES.

    The last finding is a problem exactly if this process has no GPU.
    """
    machine = read_machine()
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
    if why := next(filter(None, (card.unknown.get("processes") for card in snapshot.cards)), None):
        problem, _, remedy = why.partition(". ")
        yield Finding(f"Shares hold, but no process can be named: {problem}.", remedy)
    given = given_cards(snapshot, mask)
    last = len({card.index for card in snapshot.cards}) - 1
    fix = f"Unset it, or list GPUs from 0 to {last}. In a Slurm job, ask for one with --gpus=1."
    if not given:
        what = repr(mask) if mask and mask.strip() else "empty"
        yield Finding(f"CUDA_VISIBLE_DEVICES is {what}, which hides every GPU.", fix)
        return
    if mask and len(given) < len(entries := mask.rstrip(", ").split(",")):
        bad = entries[len(given)].strip()
        yield Finding(f"CUDA_VISIBLE_DEVICES={mask}: {bad!r} is no GPU, and ends the list.", fix)
    gpus = [
        f"{label(card)} ({card.name}"
        + (f", {format_size(card.free)} free)" if card.free is not None else ")")
        for slices in given.values()
        for card in slices
    ]
    yield Finding(f"Driver {snapshot.driver or 'found'}; this process may use {', '.join(gpus)}.")


def _check_cuda(probe: ProbeResult) -> Iterator[Finding]:
    """Checks that the driver's CUDA library loads and starts."""
    if "libcuda_error" in probe.facts:
        yield Finding(
            f"The driver's CUDA library does not load: {probe.facts['libcuda_error']}",
            "Install the driver's libcuda package. In a container, set "
            "NVIDIA_DRIVER_CAPABILITIES=compute,utility.",
        )
    elif code := probe.facts.get("cu_init"):
        usual = "Check access to /dev/nvidia*; after a suspend, reload the nvidia_uvm module."
        yield Finding(f"CUDA does not start (cuInit returns {code}).", _CUDA_FIXES.get(code, usual))


# The frameworks.

_JAX_FRACTIONS = ("XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION")


def _others(first: ProbeResult) -> list[str]:
    """Returns the other modules to check. TensorFlow's own checks cover a Keras that runs on it."""
    on_tensorflow = (os.environ.get("KERAS_BACKEND") or "tensorflow") == "tensorflow"
    covered = ["tensorflow"] + ["keras"] * (on_tensorflow and not first.facts.get("absent"))
    return [module for module in first.facts.get("installed", ()) if module not in covered]


def _check_framework(probe: ProbeResult, has_gpu: bool) -> Iterator[Finding]:
    """Checks that a framework imports, fits the driver and, if CUDA works, can use the GPU."""
    facts = probe.facts
    if "version" in facts:
        backend = f" with {facts['backend']}" if "backend" in facts else ""
        versions = f"{facts['version']}{backend} on Python {facts['python']}"
        yield Finding(f"{probe.name} {versions}: {facts['home']}")
    if mismatch := _version_mismatch(probe) if has_gpu else None:
        yield mismatch
    # A CPU-only TensorFlow is worth knowing of even on a login node, which has no GPU.
    is_cpu_tensorflow = probe.module == "tensorflow" and facts.get("cuda_build") is False
    cuda_works = has_gpu and facts.get("cu_init") == 0
    if "import_error" in facts:
        yield _import_failure(probe)
    elif "finished" not in facts:
        yield _early_end(probe)
    elif is_cpu_tensorflow or (cuda_works and not mismatch and probe.module != "keras"):
        yield _check_gpu(probe)


def _with_cuda(probe: ProbeResult) -> str:
    """Returns how to install the build of a framework that fits the driver."""
    facts, cuda = probe.facts, probe.facts.get("driver_cuda", 0) // 1000  # 12050 stands for 12.5.
    if probe.module == "torch":
        return f"Install a build for CUDA {cuda}, with the command that pytorch.org gives for it."
    if probe.module == "jax":
        return probe.pip(f"install --upgrade 'jax[cuda{cuda}]'")
    if probe.module == "cupy":
        old, new = facts.get("builds") or ["cupy"], f"cupy-cuda{cuda}x"
    else:
        old = [] if facts.get("cuda_build", True) else facts["cpu_packages"] or ["tensorflow"]
        new = f"'tensorflow[and-cuda]=={facts.get('version')}'"
    install = probe.pip(f"install {new}")
    return probe.pip(f"uninstall {' '.join(old)} && {install}") if old else install


def _version_mismatch(probe: ProbeResult) -> Finding | None:
    """Checks that the driver supports the major version of CUDA that a framework is built for."""
    built = re.match(r"\d+", str(probe.facts.get("cuda_version") or ""))
    # If the import failed, the log may still name the CUDA runtime that it looked for.
    built = built or re.search(r"(?<=libcudart\.so\.)\d+", probe.log)
    major, minor = divmod(probe.facts.get("driver_cuda", 0), 1000)
    if not (built and 0 < major < int(built[0])):
        return None
    other = f"Use a build for CUDA {major} through python= or path=."
    other = other if probe.module in ("tensorflow", "keras") else _with_cuda(probe)
    return Finding(
        f"Version mismatch: {probe.name} is built for CUDA {built[0]}, and the driver supports "
        f"only up to {major}.{minor // 10}.",
        f"Update the driver. Or: {other}",
    )


def _check_gpu(probe: ProbeResult) -> Finding:
    """Checks that a framework which imports can use the GPU, given that CUDA itself can."""
    facts, name, fix = probe.facts, probe.name, _with_cuda(probe)
    platforms = os.environ.get("JAX_PLATFORMS") or "cuda"
    if facts.get("cuda_build") is False:
        return Finding(f"This is a CPU-only build of {name}.", fix)
    if len(facts.get("builds", ())) > 1:
        return Finding(f"Several builds of {name} overwrite each other.", fix)
    if probe.module == "jax" and all(map(os.environ.get, _JAX_FRACTIONS)):
        both = " and ".join(_JAX_FRACTIONS)
        return Finding(f"{both} are both set, so JAX runs on the CPU.", "Unset the first.")
    if probe.module == "jax" and not {"cuda", "gpu"} & set(platforms.split(",")):
        return Finding(f"JAX_PLATFORMS={platforms} keeps JAX off the GPU.", "Unset it.")
    if (count := facts.get("gpus", 0)) is None:
        return Finding(f"{name} loads its CUDA plugin.")
    if count:
        return Finding(f"{name} sees {count} GPU{'s' * (count > 1)}.")
    named = re.findall(r"Could not load dynamic library '([^']+)'", probe.log)
    optional = ("libnvinfer", "libcuda.")  # TensorRT is not needed, and libcuda has its own check.
    if missing := [each for each in dict.fromkeys(named) if not each.startswith(optional)]:
        return Finding(
            f"{name} cannot load {', '.join(missing)}, so it ignores the GPU.",
            f"{fix}; or add the folder that has the libraries to LD_LIBRARY_PATH before Jupyter "
            "starts.",
        )
    return Finding(f"{name} finds no GPU: {facts.get('gpu_error') or probe.log_ending()}", fix)


def _repair(probe: ProbeResult) -> str:
    """Returns the fix for an import that fails for no known reason."""
    if probe.module == "keras":
        return "Set KERAS_BACKEND to one that is installed: tensorflow, jax or torch."
    return probe.pip(f"install --force-reinstall {probe.module}")


def _import_failure(probe: ProbeResult) -> Finding:
    """Explains an exception from a framework's import."""
    facts, error = probe.facts, probe.facts["import_error"]
    if facts.get("absent"):  # The others are probed only where they are installed.
        return Finding(
            f"TensorFlow is not installed for {probe.python}.",
            probe.pip("install 'tensorflow[and-cuda]'") + "; or name one with python= or path=.",
        )
    if facts.get("impostor"):
        return Finding(
            f"'import {probe.module}' finds {facts['impostor']}, which is not {probe.name}.",
            "Rename or remove it.",
        )
    clash = re.search("numpy|protobuf|_ARRAY_API|descriptor", error + probe.log, re.IGNORECASE)
    if "GLIBC" in error:
        fix = "The system's C or C++ library is too old: use a conda environment or a container."
    elif "_tf_api_names" in error:  # TensorFlow 2.22.1 admits NumPy 2.6, so pip would keep that.
        fix = "NumPy is too new for it: " + probe.pip("install 'numpy<2.6'")
    elif clash and probe.module == "tensorflow":
        install = probe.pip("install tensorflow")
        fix = f"NumPy or protobuf does not match it. {install} restores them."
    else:
        fix = _repair(probe)
    return Finding(f"{probe.name} does not import: {error}", thread_failure_advice(error) or fix)


def _early_end(probe: ProbeResult) -> Finding:
    """Explains a probe that crashed or hung, by the last step that it reported."""
    step = f"listing {probe.name}'s GPUs" if "version" in probe.facts else f"importing {probe.name}"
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
        fix = thread_failure_advice(probe.log) or _repair(probe)
    return Finding(f"Python {how} while {step}. Its log ends: {probe.log_ending()}", fix)


def _check_jupyter() -> Iterator[Finding]:
    """Checks this environment's configuration on disk. A server in another one has its own."""
    try:
        from jupyter_core.paths import jupyter_config_path
        from jupyter_server.config_manager import BaseJSONConfigManager
    except ImportError:  # Without a Jupyter server, there is nothing to enable.
        return

    def read_config(section: str, folder: str, *keys: str) -> dict[str, Any]:
        """Returns what is on and off under `keys`, merged over Jupyter's folders. A list is on."""
        merged: dict[str, Any] = {}
        for root in reversed(jupyter_config_path()):
            with suppress(OSError, ValueError, AttributeError, TypeError):  # A damaged file
                value = BaseJSONConfigManager(config_dir=os.path.join(root, folder)).get(section)
                for key in keys:
                    value = value.get(key, {})
                merged |= value if isinstance(value, dict) else dict.fromkeys(value, True)
        return merged

    server = read_config("jupyter_server_config", "", "ServerApp", "jpserver_extensions")
    states = [on for name, on in server.items() if name.split(".")[0] == "tfalloc_magic"]
    if states and all(states):
        yield Finding("The server extension is enabled.")
    else:
        yield Finding(
            f"The server extension is {'disabled' if states else 'not enabled'}, so the sidebar "
            "has no data.",
            "jupyter server extension enable tfalloc_magic, then restart the server.",
        )
    if read_config("page_config", "labconfig", "disabledExtensions").get("tfalloc-magic"):
        yield Finding("The sidebar is disabled.", "jupyter labextension enable tfalloc-magic")


# The defaults.

_KERNEL = """
import os
from ipykernel.kernelapp import IPKernelApp
app = IPKernelApp.instance()
app.initialize()
os._exit("tfalloc_magic" not in app.shell.extension_manager.loaded)
"""


def _check_defaults(site: defaults.Defaults, settings: Settings) -> Iterator[Finding]:
    """Shows the defaults in force, and checks that they reach a kernel."""
    for fault in site.faults:
        yield Finding(fault, "Correct it, or ask your administrator to.")
    if not site.settings.given():
        places = ", ".join(map(str, defaults.files()))
        yield Finding(f"No defaults are in force from {places} or {defaults.VARIABLE}.")
        return
    yield Finding(f"Defaults: {site.describe()}")
    if _kernels_load_us(settings.timeout or _TIMEOUT):
        yield Finding("Kernels load the extension, and so follow the defaults.")
        return
    file = Path(sys.prefix, "etc", "ipython", "ipython_kernel_config.py")
    yield Finding(
        "Kernels do not load the extension, so they ignore the defaults until a notebook runs "
        "%load_ext tfalloc_magic.",
        f"""mkdir -p {shlex.quote(str(file.parent))} && echo 'c.InteractiveShellApp.extensions"""
        f""".append("tfalloc_magic")' >> {shlex.quote(str(file))}""",
    )


def _kernels_load_us(timeout: float) -> bool:
    """Starts a kernel of this environment, since any of IPython's files may load an extension."""
    from jupyter_client.kernelspec import KernelSpecManager

    specs = KernelSpecManager().get_all_specs().values()
    if any(word.endswith("tfalloc_magic") for each in specs for word in each["spec"]["argv"]):
        return True  # As with --ext.
    with tempfile.TemporaryDirectory() as folder, suppress(subprocess.TimeoutExpired):
        options = ["-f", f"{folder}/kernel.json", "--HistoryManager.enabled=False"]
        quiet: dict[str, Any] = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.DEVNULL)
        command = [sys.executable, "-c", _KERNEL, *options]
        variables = environment.worker_environment()
        return not subprocess.run(command, env=variables, timeout=timeout, **quiet).returncode
    return False
