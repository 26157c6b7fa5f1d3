"""Turns a snapshot into Prometheus metrics, by GPU and user. No label names a notebook or a pid."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from prometheus_client import generate_latest
from prometheus_client.core import GaugeMetricFamily

from tfalloc_magic.gpus.model import Snapshot
from tfalloc_magic.monitor.view_model import Place, View
from tfalloc_magic.system.units import printable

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
        cards = [  # A GPU's first label is as `gpu=` names it, by nvidia-smi's number.
            ([place.label.removeprefix("GPU "), printable(card.uuid)], card, _by_user(place))
            for place in View(self.snapshot).places
            if (card := place.card)
        ]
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


def _by_user(place: Place) -> dict[str, Counter[str]]:
    """Returns each user's figures on a GPU. The user of a process with no known owner is ""."""
    users: dict[str, Counter[str]] = defaultdict(Counter)
    for holding in place.holdings:
        process = holding.process
        figures = users[printable(process.user or "")]
        figures["memory_held_bytes"] += holding.memory or 0
        figures["memory_reserved_bytes"] += holding.reserved
        figures["memory_idle_bytes"] += 0 if process.idle_since is None else holding.taken
        if process.suspended and holding.kind in ("suspended", "waiting"):
            figures["memory_suspended_bytes"] += process.share or 0
        figures["requests_waiting"] += holding.kind == "waiting"
    return users
