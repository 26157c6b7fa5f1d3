"""Turns a snapshot into Prometheus metrics, by GPU and user. No label names a notebook or a pid."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from prometheus_client import generate_latest
from prometheus_client.core import GaugeMetricFamily

from tfalloc_magic.gpus.model import Card, Snapshot
from tfalloc_magic.monitor.wording import printable

_BY_USER = {
    "memory_held_bytes": "GPU memory that the user's processes hold.",
    "memory_reserved_bytes": "GPU memory that the user's shares keep free, beyond what is held.",
    "memory_idle_bytes": "GPU memory that the user's idle processes hold or reserve.",
    "memory_suspended_bytes": "GPU memory that the user's suspended processes need to resume.",
    "requests_waiting": "The user's requests that queue for the GPU.",
}
_BY_GPU = {
    "total": "GPU memory that processes can use.",
    "used": "GPU memory in use.",
    "unattributed": "GPU memory in use that no user accounts for.",
}


@dataclass(eq=False)
class Metrics:
    """A collector of one snapshot's series, or of none."""

    snapshot: Snapshot | None = None

    def collect(self) -> Iterator[GaugeMetricFamily]:
        """Yields each family. A figure that the driver does not give has no sample."""
        if self.snapshot is None:
            return
        cards = [(_labels(card), card, _by_user(card)) for card in self.snapshot.cards]
        for name, text in _BY_GPU.items():
            family = GaugeMetricFamily(f"tfalloc_gpu_{name}_bytes", text, labels=["gpu", "uuid"])
            for labels, card, _ in cards:
                if (size := getattr(card, name)) is not None:
                    family.add_metric(labels, size)
            yield family
        for name, text in _BY_USER.items():
            family = GaugeMetricFamily(f"tfalloc_{name}", text, labels=["gpu", "uuid", "user"])
            for labels, _, users in cards:
                for user, figures in users.items():
                    family.add_metric([*labels, user], figures[name])
            yield family

    def text(self) -> bytes:
        """Returns the series in Prometheus's text format."""
        return generate_latest(self)


def _labels(card: Card) -> list[str]:
    """Returns the GPU as `gpu=` names it, by nvidia-smi's number, and its UUID."""
    slice_ = "" if card.mig_index is None else f":{card.mig_index}"
    return [f"{card.index}{slice_}", printable(card.uuid)]


def _by_user(card: Card) -> dict[str, Counter[str]]:
    """Returns each user's figures on a GPU. The user of a process with no known owner is ""."""
    users: dict[str, Counter[str]] = defaultdict(Counter)
    for process in (*card.processes, *card.reserved):
        figures, held = users[printable(process.user or "")], process.memory or 0
        taken = max(held, process.share or 0)
        figures["memory_held_bytes"] += held
        figures["memory_reserved_bytes"] += taken - held
        figures["memory_idle_bytes"] += 0 if process.idle_since is None else taken
    for process in (*card.suspended, *(p for p in card.waiting if p.suspended)):
        users[printable(process.user or "")]["memory_suspended_bytes"] += process.share or 0
    for process in card.waiting:
        users[printable(process.user or "")]["requests_waiting"] += 1
    return users
