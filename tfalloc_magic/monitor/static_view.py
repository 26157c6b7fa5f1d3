"""Renders a snapshot as a notebook output that needs no kernel to be read."""

import time

from tfalloc_magic.gpus.model import Snapshot
from tfalloc_magic.monitor import html, text
from tfalloc_magic.monitor.view_model import View


def bundle(snapshot: Snapshot) -> dict[str, str]:
    """Returns a MIME bundle, with plain text and dated HTML."""
    view = View(snapshot)
    places = "".join(
        f'<div class="tfm-place">{html.heading(place)}{html.bar(place)}</div>'
        for place in view.places
    )
    taken = time.strftime("As of %Y-%m-%d %H:%M:%S", time.localtime(snapshot.time))
    return {
        "text/plain": text.plain(view),
        "text/html": (
            f'{html.style()}<div class="tfm">{places}{html.table(view)}'
            f'{html.notices(view)}<div class="tfm-muted">{taken}</div></div>'
        ),
    }
