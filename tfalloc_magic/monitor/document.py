"""A snapshot as JSON data, for the server's route and `tfalloc status --json`."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

from tfalloc_magic.gpus.model import Snapshot
from tfalloc_magic.monitor import wording


def document(snapshot: Snapshot) -> dict[str, Any]:
    data = asdict(snapshot)
    for fields, card in zip(data["cards"], snapshot.cards, strict=True):
        fields["unattributed"] = card.unattributed
    data["notices"] = wording.notices(snapshot)
    return data
