"""Reads the options that the user has written in `srun=`."""

import re
from dataclasses import dataclass

from tfalloc_magic.errors import SettingsError

# These would take the job's stdio away from us, or run more than one agent.
_REFUSED = {
    *("--pty", "-l", "--label", "-u", "--unbuffered", "-o", "--output", "-i", "--input"),
    *("-e", "--error", "--multi-prog", "--test-only", "-Q", "--quiet"),
}
_COUNTS = {"-n", "--ntasks", "-N", "--nodes"}
_GPU_COUNTS = {"-G", "--gpus", "--gpus-per-node", "--gpus-per-task", "--gpus-per-socket"}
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
        return self.name in _GPU_COUNTS or bool(
            lists_resources and _GPU_RESOURCE.search(self.value)
        )

    @property
    def gpu_count(self) -> int | None:
        """How many whole GPUs it asks for, if it asks for nothing else, such as their type."""
        if self.name == "--gres" and (plain := re.fullmatch(r"gpu(?::([0-9]+))?", self.value)):
            return int(plain[1] or 1)
        return int(self.value) if self.name in _GPU_COUNTS and self.value.isdecimal() else None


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
