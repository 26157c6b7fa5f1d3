"""What one process gets: which GPUs, and how much of each. It is sent to workers as JSON."""

import json
import math
import re
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING

from tfalloc_magic.errors import SettingsError, ShareError
from tfalloc_magic.settings import Settings
from tfalloc_magic.system.units import GIB, MIB, format_size

if TYPE_CHECKING:
    from tfalloc_magic.gpus.model import Card

HEADROOM = 768 * MIB
"""The CUDA context, cuDNN and cuBLAS live outside TensorFlow's allocator, and take about this."""
GRANULE = 2 * MIB
"""The driver's unit of allocation. TensorFlow loses a cap that is not a multiple of it."""

_OUT_OF_MEMORY = re.compile(
    r"ResourceExhaustedError|RESOURCE_EXHAUSTED|OOM when allocating|CUDA_ERROR_OUT_OF_MEMORY"
    r"|Out of memory while trying to allocate|failed to allocate memory \[Op"
    r"|Dst tensor is not initialized|CUBLAS_STATUS_ALLOC_FAILED|CUDNN_STATUS_ALLOC_FAILED"
)
# Those of PyTorch, CuPy and JAX, in that order.
_OTHERS_OUT_OF_MEMORY = re.compile(
    r"CUDA (error: )?out of memory|Out of memory allocating|cudaErrorMemoryAllocation"
    r"|(?s:(Jax|Xla)RuntimeError.*RESOURCE_EXHAUSTED)|ValueError: RESOURCE_EXHAUSTED"
)
_WHOLE_STEP = re.compile("Out of memory while trying to allocate")
"""XLA asks for all the memory of a compiled step at once."""
_FAILED_SIZE = re.compile(r"allocat(?:e|ing) (\d[\d,]*(?:\.\d+)?) ?([KMGT]?)(?:i?B|bytes)")
_FAILED_SHAPE = re.compile(r"shape ?\[(\d+(?:,\d+)*)\] and type ([a-z]+)(\d*)")


@dataclass(frozen=True)
class Grant:
    """One GPU of a plan."""

    label: str
    """As nvidia-smi counts: "GPU 1", "GPU 1 MIG slice 0"."""
    uuid: str
    name: str
    total: int | None
    share: int | None = None
    """The bound on the whole process; ``None`` for no cap."""
    reserve: int = 0
    """What others must leave free. With unified memory it may be less than the share."""


@dataclass(frozen=True)
class Plan:
    """The GPUs of one process, and how it is held to them. With no grants it runs on the CPU."""

    grants: tuple[Grant, ...] = ()
    mask: str | None = None
    """The CUDA_VISIBLE_DEVICES to set; ``None`` leaves the inherited one."""
    headroom: int = HEADROOM
    growth: bool = True
    unified: bool = False
    note: str = ""
    """Why there is no GPU, or what is amiss with one."""
    binds_all: bool = False
    """Whether the share binds every framework and Python program, and not just TensorFlow."""

    @property
    def on_gpu(self) -> bool:
        return bool(self.grants)

    @property
    def share(self) -> int | None:
        """Bytes on each GPU. If the GPUs differ in size, the smallest."""
        return min((grant.share for grant in self.grants if grant.share), default=None)

    @property
    def total_share(self) -> int | None:
        """Bytes on all GPUs together."""
        return sum(grant.share or 0 for grant in self.grants) or None

    def limit_mib(self, grant: Grant) -> int | None:
        """Returns the cap on TensorFlow's allocator."""
        if grant.share is None:
            return None
        return (grant.share - self.headroom) // GRANULE * GRANULE // MIB

    def describe(self, note: bool = True) -> str:
        """Returns one line: which physical GPU, how much, and TensorFlow's name for it."""
        if not self.grants:
            return f"Running on the CPU. {self.note if note else ''}".strip()
        parts = [
            f"{grant.label} ({grant.name}): {self._amount(grant)}, as /GPU:{position}"
            for position, grant in enumerate(self.grants)
        ]
        reach = " The share binds only TensorFlow." * bool(self.share and not self.binds_all)
        return f"{'; '.join(parts)} in TensorFlow.{reach} {self.note if note else ''}".strip()

    def _amount(self, grant: Grant) -> str:
        """Returns the size of a grant, in words."""
        total = f" of {format_size(grant.total)}" if grant.total else ""
        if grant.share is None:
            amount = f"no cap, up to all{total}"
        else:
            percent = f" ({100 * grant.share / grant.total:.3g}%)" if grant.total else ""
            amount = f"{format_size(grant.share)}{total}{percent}"
        return amount + " in unified memory" * self.unified + " at once" * (not self.growth)

    def advice_for(
        self, error: str, where: str = "", most: int | None = None, variables: str = ""
    ) -> str | None:
        """Returns what to do, if this error or log tells that a framework ran out of GPU memory.

        `where` is the magic that takes a larger share, `most` the largest share that is free now,
        and `variables` a sentence on what holds the memory.
        """
        if not (self.on_gpu and is_out_of_memory(error)):
            return None
        grant = min(self.grants, key=lambda grant: grant.share or 0)
        others = "or see who holds the memory with %tfalloc or tfalloc status."
        if grant.share is None:
            cause = f"{grant.label} is full; this process had no cap."
            cure = f"Try a smaller batch or gpu=auto, {others}"
        elif _OTHERS_OUT_OF_MEMORY.search(error) and not self.binds_all:
            cause = (
                f"The share of {format_size(grant.share)} binds only TensorFlow (cap=all changes "
                "that), so it was the GPU that ran out."
            )
            cure = f"Try a smaller batch or gpu=auto, {others}"
        else:
            cause = (
                f"The share on {grant.label} is {format_size(grant.share)}, of which tensors can "
                f"use {format_size(grant.share - self.headroom)}."
            )
            cure = self._larger_share(grant, error, where, most)
        return " ".join(filter(None, [cause, variables, cure]))

    def _larger_share(self, grant: Grant, error: str, where: str, most: int | None) -> str:
        """Returns the advice for a share that has run out with this error."""
        share, wanted = grant.share or 0, _size_wanted(error)
        whole = (grant.total or 0) // GIB if grant.total and not self.unified else math.inf
        if share > 0.95 * whole * GIB:
            return "That is the whole GPU: use a smaller batch, or unified=on frac=2."
        enough = math.ceil(max(2 * share, share + 1.5 * wanted) / GIB)
        if most and not _WHOLE_STEP.search(error):
            # Nothing tells how much the rest of the step would have taken, and the line must work.
            enough = max(enough, min(16 * share, most // 2) // GIB)
        free = whole if most is None else most // GIB
        words = f"mem={min(enough, free)}GB"
        if free * GIB < min(whole * GIB, share + wanted + 1):  # What is free would not do.
            words = f"mem={min(enough, whole)}GB wait=10m"
        line = f":\n{where} {words}" if where else f", as in {words}."
        return f"Use a smaller batch, or raise the share{line}"

    def to_json(self) -> str:
        """Returns the text that `from_json` reads."""
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "Plan":
        """Returns the plan that `to_json` wrote."""
        fields = json.loads(text)
        return cls(**{**fields, "grants": tuple(Grant(**grant) for grant in fields["grants"])})


def is_out_of_memory(error: str) -> bool:
    """Returns whether an error's text, or a log, tells that a framework ran out of memory."""
    return bool(_OUT_OF_MEMORY.search(error) or _OTHERS_OUT_OF_MEMORY.search(error))


def _size_wanted(error: str) -> int:
    """Returns the bytes of the largest allocation that an error says has failed, or 0."""
    units = {"": 1, "K": 1 << 10, "M": MIB, "G": GIB, "T": 1 << 40}
    found = _FAILED_SIZE.findall(error)
    sizes = [float(number.replace(",", "")) * units[unit] for number, unit in found]
    for shape, kind, bits in _FAILED_SHAPE.findall(error):
        item = int(bits or {"double": 64, "half": 16, "bool": 8}.get(kind, 32)) // 8
        sizes.append(math.prod(map(int, shape.split(","))) * item)
    return int(max(sizes, default=0))


def label(card: "Card") -> str:
    """Returns a GPU's name for messages, with nvidia-smi's number."""
    return f"GPU {card.index}" + ("" if card.mig_index is None else f" MIG slice {card.mig_index}")


def check(settings: Settings) -> None:
    """Refuses what is wrong on any machine."""
    if settings.frac is not None and settings.frac > 1 and not settings.unified:
        raise ShareError(
            f"A share of {100 * settings.frac:g}% is more than the whole GPU. Write frac=1 for all "
            f"that is free, or {settings.pick(['frac']).words()} unified=on to exceed the GPU."
        )
    if settings.mem is not None and settings.mem < smallest_share(settings):
        raise SettingsError(too_small(settings, settings.mem))


def gpu_kind(settings: Settings) -> str:
    """Returns how the GPUs are chosen: all, auto, named or none."""
    return settings.gpu.kind if settings.gpu else "all"


def headroom_of(settings: Settings) -> int:
    """Returns the part of a share that is left for CUDA and its libraries."""
    return HEADROOM if settings.headroom is None else settings.headroom


def smallest_share(settings: Settings) -> int:
    """Returns the smallest share that leaves TensorFlow anything."""
    return headroom_of(settings) + GRANULE


def too_small(settings: Settings, share: int) -> str:
    """Returns the message for a share below the smallest."""
    return (
        f"A share of {format_size(share)} leaves TensorFlow nothing, as CUDA and its libraries "
        f"need {format_size(headroom_of(settings))} of it (headroom). "
        f"Ask for more than mem={math.ceil(smallest_share(settings) / MIB)}MiB."
    )
