"""A snapshot as a notebook output that needs no kernel to be read."""

from __future__ import annotations

import time

from tfalloc_magic.gpus.model import Snapshot
from tfalloc_magic.monitor import html, text
from tfalloc_magic.monitor.bars import Colours, bars


def bundle(snapshot: Snapshot) -> dict[str, str]:
    colours = Colours(snapshot)
    cards = "".join(
        f'<div class="tfm-card">{html.heading(bar)}{html.strip(bar, colours)}</div>'
        for bar in bars(snapshot)
    )
    taken = time.strftime("As of %Y-%m-%d %H:%M:%S", time.localtime(snapshot.time))
    return {
        "text/plain": text.plain(snapshot),
        "text/html": (
            f'{html.style()}<div class="tfm">{cards}{html.table(snapshot, colours)}'
            f'{html.notices(snapshot)}<div class="tfm-muted">{taken}</div></div>'
        ),
    }
