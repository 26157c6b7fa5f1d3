"""Reads the GPUs' figures. They come from NVML; CUDA and the host fill in what NVML cannot tell."""

from dataclasses import replace
from typing import Any

import psutil

from tfalloc_magic.gpus import cuda, nvml
from tfalloc_magic.gpus.model import Card, Snapshot
from tfalloc_magic.gpus.nvml_proxy import proxy

_SIZES = ("total", "used", "free")
_FROM_NVML = (*_SIZES, "processes", "utilization", "temperature", "power", "power_limit")


def read(*, sensors: bool = False) -> Snapshot:
    """Returns the GPUs with their memory and pids; with `sensors`, also load, heat and power."""
    snapshot = proxy.read(nvml.read, sensors=sensors)
    if not snapshot.cards and (cards := _cards_without_nvml(snapshot.error)):
        snapshot = replace(snapshot, cards=cards, error=None)
    if any(card.total is None for card in snapshot.cards):
        return replace(snapshot, cards=tuple(map(_with_sizes, snapshot.cards)))
    return snapshot


def _cards_without_nvml(error: str | None) -> tuple[Card, ...]:
    """Returns the GPUs that CUDA finds. A framework will use them, so they need their cap."""
    reason = "this machine has CUDA but no NVML" if error in (None, nvml.NOT_INSTALLED) else error
    return tuple(
        Card(
            index,
            device.uuid,
            device.name,
            compute_capability=(device.major, device.minor),
            unknown=dict.fromkeys(_FROM_NVML, str(reason).rstrip(".")),
        )
        for index, device in enumerate(cuda.devices())
    )


def _with_sizes(card: Card) -> Card:
    """Returns the GPU with CUDA's figure for its size, if NVML has given none."""
    if card.total is not None or card.error:
        return card
    device = next((each for each in cuda.devices() if each.uuid == card.uuid), None)
    if device is None or not device.total:
        return card
    sizes: dict[str, Any] = {"total": device.total}
    if device.integrated:  # What the host could give to a program, it can give to the GPU.
        free = min(psutil.virtual_memory().available, device.total)
        sizes |= {"used": device.total - free, "free": free}
    unknown = {name: why for name, why in card.unknown.items() if name not in sizes}
    return replace(card, **sizes, integrated=device.integrated, unknown=unknown)
