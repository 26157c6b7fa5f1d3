"""The calls of tf-alloc, so that its users change only the import."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from numbers import Integral

from tfalloc_magic.errors import NoSuchCardError
from tfalloc_magic.settings import Scope, from_keywords
from tfalloc_magic.shares.machine import read_machine
from tfalloc_magic.shares.planner import given_cards, why_no_gpu
from tfalloc_magic.system import platforms
from tfalloc_magic.system.notices import say
from tfalloc_magic.system.units import MIB


def allocate(gpu: object = None, percentage: object = None, **settings: object) -> None:
    """Keeps this process within a share of a GPU. Call it before TensorFlow is first used.

    ``allocate(1, 0.5)`` is half of GPU 1. The settings of ``%tfalloc`` that act on the process
    itself are keywords: ``allocate(gpu="auto", mem="8GB", wait="5m")``.

    Raises an IndexError for a GPU that does not exist, and a ValueError for a share that is out
    of range, not free, or too late to take effect. Both are TfallocErrors.
    """
    if isinstance(gpu, Integral) and int(gpu) < 0:
        raise NoSuchCardError(f'There is no GPU {gpu}. For the CPU, write gpu="none".')
    asked = from_keywords({"gpu": gpu, "percentage": percentage, **settings})
    asked.only(Scope.PROCESS.keys, "allocate()")
    if not platforms.IS_LINUX:
        platforms.say_limits()
        return
    # Late, since these need Linux and the rest of this module does not.
    from tfalloc_magic.shares import memory
    from tfalloc_magic.shares.process import Layer, this_process

    memory.register()
    summary, notices = this_process.apply(Layer("user", asked, is_strict=True))
    if (plan := this_process.plan) and plan.note and plan.note in summary:
        say(summary)
    for notice in notices:
        say(notice)


@dataclass(frozen=True)
class Gpu:
    """One GPU as it was when asked. Sizes are MiB, and NaN if the driver does not know them."""

    device_id: int
    gpu_name: str
    total_memory: float
    used_memory: float
    freed_memory: float
    _uuid: str = field(repr=False)
    _room: float = field(repr=False)
    """What is neither used nor reserved."""

    def state(
        self,
        gpu_id: bool = True,
        total_memory: bool = True,
        used: bool = True,
        free: bool = True,
        percentage_of_use: bool = True,
        percentage_of_free: bool = True,
        *,
        percentage_of_used: bool | None = None,
    ) -> str:
        """Returns the chosen fields in one line, in tf-alloc's layout for those who parse it."""
        use = percentage_of_use if percentage_of_used is None else percentage_of_used
        total = self.total_memory
        fields = [
            (gpu_id, "GPU ID", self.device_id),
            (total_memory, "Total Memory", total),
            (used, "Used", self.used_memory),
            (free, "Free", self.freed_memory),
            (use, "Percentage of Use", round(self.used_memory / total, 2)),
            (percentage_of_free, "Percentage of Free", round(self.freed_memory / total, 2)),
        ]
        return " || ".join(
            f"{name}: {'n/a' if math.isnan(value) else value}" for on, name, value in fields if on
        )

    def allocate(self, percentage: object = None, **settings: object) -> None:
        """Calls `allocate` for this GPU."""
        allocate(self._uuid or self.device_id, percentage, **settings)

    def _largest_share(self) -> str:
        """Returns the line that `current` prints for this GPU."""
        where = f"GPU {self.device_id} ({self.gpu_name})"
        if math.isnan(self._room):
            return f"{where}: n/a, since the driver gives no figures for its memory."
        share = math.floor(100 * self._room / self.total_memory) / 100
        return f"{where}: the largest share that fits is {share:g} ({self._room:.0f} MiB)."


class Gpus:
    """The GPUs that this process was given, by the number that ``allocate`` takes."""

    def __init__(self, gpus: list[Gpu], why_none: str) -> None:
        self.gpus = gpus
        self._why_none = why_none

    @property
    def num_gpu(self) -> int:
        """How many GPUs there are."""
        return len(self.gpus)

    def __len__(self) -> int:
        return len(self.gpus)

    def __iter__(self) -> Iterator[Gpu]:
        return iter(self.gpus)

    def __getitem__(self, device_id: int) -> Gpu:
        for gpu in self.gpus:
            if gpu.device_id == device_id:
                return gpu
        ids = ", ".join(str(gpu.device_id) for gpu in self.gpus)
        advice = f"The GPUs are {ids}." if ids else self._why_none
        raise NoSuchCardError(f"There is no GPU {device_id!r}. {advice}")

    def __repr__(self) -> str:
        return self.state()

    def state(self, *fields: bool, **named: bool) -> str:
        """Returns a line for each GPU. It takes what a GPU's ``state`` takes."""
        if not self.gpus:
            return f"No GPU. {self._why_none}"
        lines = [f"\t{gpu.state(*fields, **named)}" for gpu in self.gpus]
        return "\n".join([f"Num GPUs: {len(self)}", "GPU Stats:", *lines])


def get_gpu_objects() -> Gpus:
    """Returns the GPUs that this process was given. The slices of a MIG GPU share its number."""
    machine = read_machine()
    gpus, rooms = [], machine.rooms()
    for number, cards in given_cards(machine.snapshot, machine.mask).items():
        for card in cards:
            room = rooms.get(card.uuid)
            total, used, free, spare = (
                math.nan if size is None else float(max(0, size) // MIB)
                for size in (card.total, card.used, card.free, room.size if room else None)
            )
            gpus.append(Gpu(number, card.name, total, used, free, card.uuid, spare))
    return Gpus(gpus, why_no_gpu(machine.snapshot, machine.mask))


def current(
    gpu_id: bool = False,
    total_memory: bool = False,
    used: bool = False,
    free: bool = False,
    percentage_of_use: bool = False,
    percentage_of_free: bool = False,
    *,
    percentage_of_used: bool = False,
) -> None:
    """Prints the largest share that would fit on each GPU, and the chosen fields."""
    use = percentage_of_use or percentage_of_used
    fields = (gpu_id, total_memory, used, free, use, percentage_of_free)
    gpus = get_gpu_objects()
    if any(fields) or not gpus:
        print(gpus.state(*fields))
    for gpu in gpus:
        print(gpu._largest_share())
