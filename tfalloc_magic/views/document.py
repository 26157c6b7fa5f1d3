"""A snapshot as JSON data, for the server's route and `tfalloc status --json`."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

from ..gpus.model import Snapshot
from . import wording


def document(snapshot: Snapshot) -> dict[str, Any]:
    data = asdict(snapshot)
    for fields, card in zip(data["cards"], snapshot.cards, strict=True):
        fields["unattributed"] = card.unattributed
    data["notices"] = wording.notices(snapshot)
    return data
