"""Implements `%tfalloc status`, which takes the options of the command of that name."""

import json
import re
from typing import Any

from tfalloc_magic.errors import SettingsError
from tfalloc_magic.gpus.sampler import settled_snapshot
from tfalloc_magic.monitor import html, terminal, view_model
from tfalloc_magic.monitor.view_model import View


def show(shell: Any, options: str) -> None:
    """Shows the static view of the machine, or else prints what the options ask for."""
    if options:
        print(_as_asked(options))
    else:
        shell.display_pub.publish(html.bundle(settled_snapshot()))


def _as_asked(options: str) -> str:
    """Returns the text that the options ask for, however they are spelt."""
    words = set(re.findall(r"[^\W_]+", re.sub(r"by\W?_?users?", "user", options.lower())))
    if words == {"prometheus"}:
        from tfalloc_magic.monitor.metrics import Metrics

        return Metrics(settled_snapshot()).text().decode()
    if not words or words - {"user", "json"}:
        raise SettingsError(
            "%tfalloc status takes only --by-user and --json, or --prometheus. "
            "For a view that stays live, write %tfalloc monitor."
        )
    snapshot = settled_snapshot()
    if "json" not in words:
        return terminal.plain(View(snapshot), by_user=True)
    data = view_model.by_user(snapshot) if "user" in words else view_model.document(snapshot)
    return json.dumps(data, indent=2)
