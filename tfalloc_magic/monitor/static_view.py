"""Renders a snapshot as a notebook output that needs no kernel to be read."""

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
    return {
        "text/plain": text.plain(view),
        "text/html": (
            f'{html.style()}<div class="tfm">{places}{html.table(view)}'
            f'{html.notices(view)}<div class="tfm-muted">As of {html.taken(snapshot)}</div></div>'
        ),
    }
