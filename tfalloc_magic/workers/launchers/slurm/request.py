"""Decides what to ask of srun, given the settings and the allocation that we may already be in."""

import shutil
from collections.abc import Mapping
from dataclasses import dataclass, replace

from tfalloc_magic.errors import SettingsError, WorkerError
from tfalloc_magic.settings import Settings, parse

# These would take the job's stdio away from us, or run more than one agent.
_REFUSED = {
    *("--pty", "-l", "--label", "-u", "--unbuffered", "-o", "--output", "-i", "--input"),
    *("-e", "--error", "--multi-prog", "--test-only", "-Q", "--quiet"),
}
_COUNTS = {"-n", "--ntasks", "-N", "--nodes"}
# These mean nothing to a step in an allocation, so they ask for a job of its own.
_OF_A_NEW_JOB = {
    *("-p", "--partition", "-A", "--account", "-q", "--qos", "--reservation", "-M", "--clusters"),
}


@dataclass(frozen=True)
class Request:
    """How to run srun."""

    arguments: list[str]
    """srun, and its options."""
    environment: dict[str, str]
    on_node: Settings
    """The settings as the agent applies them, to the GPUs that Slurm has chosen."""
    is_step: bool
    """Whether it is a step in an allocation that is not ours to cancel."""


def _options(words: tuple[str, ...]) -> dict[str, str]:
    """Returns each option by the name that was typed, with its value if it seems to have one."""
    found = {}
    for word, following in zip(words, (*words[1:], ""), strict=False):
        if word.startswith("--"):
            name, equals, value = word.partition("=")
            found[name] = value if equals else following
        elif word.startswith("-"):
            found[word[:2]] = word[2:] or following
    return found


def request_for(settings: Settings, environment: Mapping[str, str]) -> Request:
    """Asks for a step if the allocation that we are in will do, and otherwise for a new job."""
    words = settings.srun or ()
    options = _options(words)
    _check(words, options)
    srun = shutil.which("srun", path=environment.get("PATH"))
    if not srun:
        raise WorkerError("on=slurm needs srun, which is not on this machine's PATH. Use on=local.")

    on_node = replace(settings, on=None, srun=None)
    gpus = 0
    if not _asks_for_gpus(options):
        choice = settings.gpu
        if choice and any(not str(name).isdigit() for name in choice.names):
            raise SettingsError("Slurm chooses the GPU, so gpu= cannot name one. Use gpu=auto.")
        gpus = 1 if choice is None or choice.count is None else choice.count
        on_node = parse("gpu=all" if gpus else "gpu=none").over(on_node)

    inside = "SLURM_JOB_ID" in environment
    has_gpus = any(
        name in environment for name in ("SLURM_JOB_GPUS", "SLURM_STEP_GPUS", "SLURM_GPUS")
    )
    has_gpus |= environment.get("SLURM_GPUS_ON_NODE", "0") != "0"
    wants_gpus = bool(gpus) or _asks_for_gpus(options)
    partition = options.get("--partition") or options.get("-p")
    elsewhere = options.keys() & _OF_A_NEW_JOB
    if partition == environment.get("SLURM_JOB_PARTITION"):
        elsewhere -= {"-p", "--partition"}
    is_step = inside and not elsewhere and (has_gpus or not wants_gpus)

    # A new job must not inherit the variables that describe the present one.
    variables = {
        name: value
        for name, value in environment.items()
        if name != "CUDA_VISIBLE_DEVICES"
        and (
            is_step
            or not inside
            or name == "SLURM_CONF"
            or not name.startswith(("SLURM_", "SRUN_"))
        )
    }
    ours = ["--job-name=tfalloc", "--export=ALL", *([f"--gpus={gpus}"] if gpus else [])]
    if is_step:
        # A step that runs the kernel holds the allocation's resources, and would make ours wait.
        ours += ["--exact", *(["--overlap"] if "SLURM_STEP_ID" in environment else [])]
    return Request(
        [srun, *ours, *words, "--nodes=1", "--ntasks=1"],
        variables,
        on_node,
        is_step or "--jobid" in options,
    )


def _asks_for_gpus(options: dict[str, str]) -> bool:
    return "gpu" in options.get("--gres", "") or any(
        name == "-G" or name.startswith("--gpus") for name in options
    )


def _check(words: tuple[str, ...], options: dict[str, str]) -> None:
    """Refuses arguments with which srun would not run exactly one agent, connected to us."""
    for before, word in zip(("=", *words), words, strict=False):
        if word == "--" or (not word.startswith("-") and ("=" in before or before[0] != "-")):
            raise SettingsError(
                f"srun would take {word!r} for a command. Give only its options, "
                'as in srun="--partition=gpu --time=30".'
            )
    if refused := sorted(options.keys() & _REFUSED):
        raise SettingsError(f"srun's {refused[0]} would cut us off from the worker. Leave it out.")
    for name in options.keys() & _COUNTS:
        if options[name] != "1":
            raise SettingsError(f"A worker is one task on one node, so {name} can only be 1.")
