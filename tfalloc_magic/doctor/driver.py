"""Checks NVIDIA's driver and this process's GPUs, whatever the framework."""

from collections.abc import Iterator

from tfalloc_magic.doctor.findings import Finding
from tfalloc_magic.doctor.probe_runner import ProbeResult
from tfalloc_magic.shares.gpu_choice import given_cards, label
from tfalloc_magic.shares.machine import read_machine
from tfalloc_magic.units import format_size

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


def check_cuda(probe: ProbeResult) -> Iterator[Finding]:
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
