"""What one process gets: which GPUs, and how much of each. It is sent to workers as JSON."""

import json
import math
import re
from dataclasses import asdict, dataclass

from tfalloc_magic.errors import SettingsError, ShareError
from tfalloc_magic.settings import Settings
from tfalloc_magic.units import GIB, MIB, format_size

HEADROOM = 768 * MIB
"""The CUDA context, cuDNN and cuBLAS live outside TensorFlow's allocator, and take about this."""
GRANULE = 2 * MIB
"""The driver's unit of allocation. TensorFlow loses a cap that is not a multiple of it."""

_OUT_OF_MEMORY = re.compile(
    r"ResourceExhaustedError|RESOURCE_EXHAUSTED|OOM when allocating|CUDA_ERROR_OUT_OF_MEMORY"
    r"|Dst tensor is not initialized|CUBLAS_STATUS_ALLOC_FAILED|CUDNN_STATUS_ALLOC_FAILED"
)
# Those of PyTorch, CuPy and JAX, in that order.
_OTHERS_OUT_OF_MEMORY = re.compile(
    r"CUDA (error: )?out of memory|Out of memory allocating|cudaErrorMemoryAllocation"
    r"|(?s:(Jax|Xla)RuntimeError.*RESOURCE_EXHAUSTED)|ValueError: RESOURCE_EXHAUSTED"
)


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
        reach = " It also binds PyTorch, JAX, CuPy and Python programs." * self.binds_all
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

    def advice_for(self, error: str) -> str | None:
        """Returns what to do, if this error or log tells that a framework ran out of GPU memory."""
        is_others = _OTHERS_OUT_OF_MEMORY.search(error)
        if not (self.on_gpu and (is_others or _OUT_OF_MEMORY.search(error))):
            return None
        if is_others and self.share and not self.binds_all:
            return (
                f"The share of {format_size(self.share)} binds only TensorFlow (cap=all changes "
                "that), so it was the GPU that ran out. Try a smaller batch or gpu=auto, or see "
                "who holds the memory with %tfalloc or tfalloc status."
            )
        return self.out_of_memory_advice()

    def out_of_memory_advice(self) -> str:
        """Returns what to do about an out-of-memory error under this plan."""
        if not self.grants:
            return "This ran on the CPU, so the host's memory ran out. Try a smaller batch."
        grant = min(self.grants, key=lambda grant: grant.share or 0)
        if grant.share is None:
            return (
                f"{grant.label} is full; this process had no cap. Try a smaller batch or gpu=auto, "
                "or see who holds the memory with %tfalloc or tfalloc status."
            )
        text = (
            f"The share on {grant.label} is {format_size(grant.share)}, of which tensors can use "
            f"{format_size(grant.share - self.headroom)}."
        )
        text += " All frameworks and programs draw on that together." * self.binds_all
        if grant.total and not self.unified and 2 * grant.share > grant.total:
            if grant.share > 0.95 * grant.total:
                return f"{text} That is the whole GPU: use a smaller batch, or unified=on frac=2."
            return f"{text} Raise it with frac= or mem= (frac=1 is all that is free)."
        return (
            f"{text} Raise it with frac= or mem=, as in mem={math.ceil(2 * grant.share / GIB)}GB."
        )

    def to_json(self) -> str:
        """Returns the text that `from_json` reads."""
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "Plan":
        """Returns the plan that `to_json` wrote."""
        fields = json.loads(text)
        return cls(**{**fields, "grants": tuple(Grant(**grant) for grant in fields["grants"])})


def check(settings: Settings) -> None:
    """Refuses what is wrong on any machine."""
    if settings.frac is not None and settings.frac > 1 and not settings.unified:
        raise ShareError(
            f"A share of {100 * settings.frac:g}% is more than the whole GPU. Write a part of it, "
            "as in frac=5%, or frac=1 for all that is free. To exceed the GPU, add unified=on."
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
