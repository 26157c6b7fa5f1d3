"""Turns a snapshot into JSON data, for the server's route and `tfalloc status --json`."""

from dataclasses import asdict
from typing import Any

from tfalloc_magic.gpus.model import Snapshot
from tfalloc_magic.monitor import users
from tfalloc_magic.monitor.view_model import View


def document(snapshot: Snapshot) -> dict[str, Any]:
    """Returns the snapshot's fields, with each GPU's unattributed memory, and `by_user`."""
    data = asdict(snapshot)
    for fields, card in zip(data["cards"], snapshot.cards, strict=True):
        fields["unattributed"] = card.unattributed
    return data | by_user(snapshot)


def by_user(snapshot: Snapshot) -> dict[str, Any]:
    """Returns the time, each user's totals, and the notices."""
    view = View(snapshot)
    totals = [asdict(user) for user in users.totals(view)]
    return {"time": snapshot.time, "users": totals, "notices": view.notices}
