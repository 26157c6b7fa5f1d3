"""Runs the doctor's checks, from the driver up to Jupyter."""

from tfalloc_magic.doctor import driver, frameworks, jupyter, tensorflow
from tfalloc_magic.doctor.findings import Finding, render
from tfalloc_magic.doctor.probe_runner import run_probe
from tfalloc_magic.errors import SettingsError
from tfalloc_magic.settings import Scope, Settings, defaults
from tfalloc_magic.shares import limits


def report(settings: Settings) -> str:
    """Returns the report for a kernel's settings, ignoring those that the doctor does not take."""
    return render(examine(settings.pick(Scope.DOCTOR.keys)))


def examine(settings: Settings) -> list[Finding]:
    """Runs every check. Refuses a setting that the doctor does not take."""
    settings.only(Scope.DOCTOR.keys, "doctor")
    findings = []
    try:  # A default `timeout` is meant for jobs, and not for the doctor.
        settings = settings.over(defaults().pick(("python", "path")))
    except SettingsError as error:
        findings.append(Finding(str(error), "Correct the variable, or ask your administrator to."))
    findings += driver.check_gpus()
    has_gpu = not findings[-1].fix
    probe = run_probe(settings)
    if has_gpu:
        findings += [*driver.check_cuda(probe), *tensorflow.check_cuda_version(probe)]
    others = set(frameworks.installed(probe)) - {"keras"}
    if others and probe.facts.get("absent") == "tensorflow":
        findings.append(Finding("TensorFlow is not installed, and no other framework needs it."))
    else:
        findings += tensorflow.check(probe, has_gpu)
    findings += frameworks.check(settings, probe, has_gpu)
    return [*findings, _check_ulimit(), *jupyter.check()]


def _check_ulimit() -> Finding:
    if warning := limits.nproc_warning():
        problem, _, remedy = warning.partition(". ")
        return Finding(f"{problem}.", remedy)
    return Finding("ulimit -u leaves room for TensorFlow's threads.")
