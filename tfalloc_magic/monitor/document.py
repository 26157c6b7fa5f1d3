"""Turns a snapshot into JSON data, for the server's route and `tfalloc status --json`."""

from dataclasses import asdict
from typing import Any

from tfalloc_magic.gpus.model import Snapshot
from tfalloc_magic.monitor import wording


def document(snapshot: Snapshot) -> dict[str, Any]:
    """Returns the snapshot's fields, with each GPU's unattributed memory and the notices."""
    data = asdict(snapshot)
    for fields, card in zip(data["cards"], snapshot.cards, strict=True):
        fields["unattributed"] = card.unattributed
    data["notices"] = wording.notices(snapshot)
    return data
