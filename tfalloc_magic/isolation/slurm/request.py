"""Decides what to ask of srun, given the settings and the allocation that we may already be in.

Inside an allocation, Slurm's own way to keep steps apart serves badly. A kernel that runs as a step
holds every resource, so its workers must overlap it, and Slurm gives each overlapping step the same
first GPU and CPU. So each worker gets its node's whole part of the allocation, and the agent there
picks the GPUs.
"""

import re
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
_GPU_COUNT_OPTIONS = {"-G", "--gpus", "--gpus-per-node", "--gpus-per-task", "--gpus-per-socket"}
# Shards and MPS are Slurm's two ways to give out a part of a GPU. "none" asks for no GPU.
_GPU_RESOURCE = re.compile(r"(^|,)(gres[:/])?(gpu|shard|mps|none)($|[:=,])", re.IGNORECASE)


@dataclass(frozen=True)
class Option:
    """One option, by the name that was typed."""

    name: str
    value: str
    words: tuple[str, ...]
    """What was typed for it."""

    @property
    def is_about_gpus(self) -> bool:
        """Whether it says which GPUs, or which part of one, the job is to have."""
        lists_resources = self.name in ("--gres", "--tres-per-task")
        return self.name in _GPU_COUNT_OPTIONS or bool(
            lists_resources and _GPU_RESOURCE.search(self.value)
        )

    @property
    def gpu_count(self) -> int | None:
        """How many whole GPUs it asks for, if it asks for nothing else, such as their type."""
        if self.name == "--gres" and (plain := re.fullmatch(r"gpu(?::([0-9]+))?", self.value)):
            return int(plain[1] or 1)
        return (
            int(self.value) if self.name in _GPU_COUNT_OPTIONS and self.value.isdecimal() else None
        )


def read_options(words: tuple[str, ...]) -> list[Option]:
    """Returns the options. Refuses those with which srun would not run one agent, joined to us."""
    options: list[Option] = []
    for word in words:
        if word.startswith("--") and word != "--":
            name, _, value = word.partition("=")
            options.append(Option(name, value, (word,)))
        elif word.startswith("-") and word != "--":
            options.append(Option(word[:2], word[2:], (word,)))
        elif word != "--" and options and options[-1].words == (options[-1].name,):
            options[-1] = Option(options[-1].name, word, (options[-1].name, word))
        else:
            raise SettingsError(
                f"srun would take {word!r} for a command. Give only its options, "
                'as in srun="--partition=gpu --time=30".'
            )
    for option in options:
        name = option.name
        if name in _REFUSED:
            raise SettingsError(f"srun's {name} would cut us off from the worker. Leave it out.")
        if name in _COUNTS and option.value != "1":
            raise SettingsError(f"A worker is one task on one node, so {name} can only be 1.")
    return options


_JOBS_AT_ONCE = 8
# These mean nothing to a step in an allocation, so they ask for a job of its own.
_OF_A_NEW_JOB = {
    *("-p", "--partition", "-A", "--account", "-q", "--qos", "--reservation", "-M", "--clusters"),
}
_OF_CPUS = {"-c", "--cpus-per-task", "--cpus-per-gpu", "--exact", "--exclusive"}
_OF_MEMORY = {"--mem", "--mem-per-cpu", "--mem-per-gpu"}
_OF_NODES = {"-r", "--relative", "-w", "--nodelist", "-x", "--exclude"}
# The variables by which an allocation shows that it has GPUs.
_GPU_IDS = ("SLURM_JOB_GPUS", "SLURM_STEP_GPUS")
_GPU_COUNTS = (
    *("SLURM_GPUS", "SLURM_GPUS_PER_NODE", "SLURM_GPUS_PER_TASK"),
    *("SLURM_GPUS_ON_NODE", "SLURM_SHARDS_ON_NODE"),
)
# Slurm describes a job or step in variables that srun also reads as options, such as
# SLURM_CPU_BIND. These are the ones that only a user or a site sets.
_USERS_VARIABLES = {
    *("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_ACCOUNT", "SLURM_QOS"),
    *("SLURM_PARTITION", "SLURM_RESERVATION", "SLURM_TIMELIMIT", "SLURM_WCKEY"),
}


@dataclass(frozen=True)
class Request:
    """How to run srun."""

    arguments: list[str]
    """srun, and its options."""
    environment: dict[str, str]
    on_node: Settings
    """The settings as the agent applies them, to the GPUs that Slurm has granted."""
    is_step: bool
    """Whether the worker is a step in an allocation that is not ours to cancel."""
    gpus_to_pick: int = 0
    """How many of the granted GPUs the agent is to pick. With 0, `on_node` says which to use."""
    nodes: int = 1
    """How many of the allocation's nodes we choose from. With 1, Slurm chooses."""


def request_for(settings: Settings, environment: Mapping[str, str]) -> Request:
    """Asks for a step if the allocation that we are in will do, and otherwise for a new job."""
    options = read_options(settings.srun or ())
    srun = shutil.which("srun", path=environment.get("PATH"))
    if not srun:
        raise WorkerError("on=slurm needs srun, which is not on this machine's PATH. Use on=local.")
    is_step = _allocation_serves(settings, options, environment)
    options, gpus = _split_off_gpus(settings, options, is_step)
    names = {option.name for option in options}
    on_node = replace(settings, on=None, srun=None)
    if gpus is not None:
        on_node = parse("gpu=all" if gpus else "gpu=none").over(on_node)

    # From a batch script, Slurm can still divide what the user has asked it to.
    divided = "SLURM_STEP_ID" not in environment and (gpus is None or bool(names & _OF_CPUS))
    overlaps = is_step and not divided
    ours = ["--job-name=tfalloc", "--export=ALL"]
    if gpus and not overlaps:
        ours.append(f"--gpus={gpus}")
    if is_step:
        # A job may remember how its first step was bound, which would leave a worker one CPU.
        ours += ["--overlap", "--cpu-bind=none"] if overlaps else ["--exact"]
        ours += ["--gres=none"] if gpus == 0 else []
        ours += [] if names & _OF_MEMORY else ["--mem=0"]  # Use the job's, and block none of it.
    words = [word for option in options for word in option.words]
    return Request(
        [srun, *ours, *words, "--nodes=1", "--ntasks=1"],
        _variables(environment, is_step),
        on_node,
        is_step or "--jobid" in names,
        gpus if gpus and overlaps else 0,
        _number(environment, "SLURM_JOB_NUM_NODES") if overlaps and not names & _OF_NODES else 1,
    )


def workers_at_once(settings: Settings, environment: Mapping[str, str]) -> int:
    """Returns how many tasks of a sweep to run together, unless the user says."""
    options = read_options(settings.srun or ())
    if not _allocation_serves(settings, options, environment):
        return _JOBS_AT_ONCE
    each = _split_off_gpus(settings, options, is_step=True)[1]
    variable = "SLURM_CPUS_ON_NODE" if each == 0 else "SLURM_GPUS_ON_NODE"
    if variable not in environment:  # As in the shell that salloc opens on a login node.
        return _number(environment, "SLURM_GPUS", _JOBS_AT_ONCE)
    on_each_node = max(1, _number(environment, variable) // (each or 1))
    return on_each_node * _number(environment, "SLURM_JOB_NUM_NODES")


def _number(environment: Mapping[str, str], name: str, default: int = 1) -> int:
    text = environment.get(name, "")
    return max(1, int(text)) if text.isdecimal() else default


def _allocation_serves(
    settings: Settings, options: list[Option], environment: Mapping[str, str]
) -> bool:
    """Returns whether we are in an allocation that has what these settings ask for."""
    partition = environment.get("SLURM_JOB_PARTITION")
    elsewhere = any(
        option.name in _OF_A_NEW_JOB
        and not (option.name in ("-p", "--partition") and option.value == partition)
        for option in options
    )
    has_gpus = any(name in environment for name in _GPU_IDS)
    has_gpus |= any(environment.get(name, "0") != "0" for name in _GPU_COUNTS)
    own = [option for option in options if option.is_about_gpus]
    wants_gpus = (
        own[-1].value != "none" if own else not (settings.gpu and settings.gpu.kind == "none")
    )
    return "SLURM_JOB_ID" in environment and not elsewhere and (has_gpus or not wants_gpus)


def _split_off_gpus(
    settings: Settings, options: list[Option], is_step: bool
) -> tuple[list[Option], int | None]:
    """Returns the options to pass on, and how many GPUs to get: None if those options say."""
    choice, own = settings.gpu, [option for option in options if option.is_about_gpus]
    if not own:
        if choice and any(not str(name).isdigit() for name in choice.names):
            raise SettingsError("Slurm chooses the GPU, so gpu= cannot name one. Use gpu=auto.")
        return options, 1 if choice is None or choice.count is None else choice.count
    # A plain count, as in a site's defaults, would give every step the same GPUs.
    if is_step and choice is None and own[-1].gpu_count is not None:
        return [option for option in options if option not in own], own[-1].gpu_count
    return options, None


def _variables(environment: Mapping[str, str], is_step: bool) -> dict[str, str]:
    """Returns srun's environment, without what describes the job or step that we run in."""
    inside = "SLURM_JOB_ID" in environment
    kept = _USERS_VARIABLES | ({"SLURM_JOB_ID"} if is_step else set())
    return {
        name: value
        for name, value in environment.items()
        if name != "CUDA_VISIBLE_DEVICES"
        and (not inside or name in kept or not name.startswith(("SLURM_", "SRUN_")))
    }
