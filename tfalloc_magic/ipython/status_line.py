"""An isolated cell's own line: what it waits for, its memory as it runs, and how it ended."""

from __future__ import annotations

import html
import time
from collections.abc import Callable
from typing import Any

from tfalloc_magic.units import format_duration, format_size
from tfalloc_magic.workers.handle import Handle

_PERIOD = 0.5
_QUIET = (
    "color:var(--jp-ui-font-color2,#777);margin:3px 0 0 0.6em;white-space:pre-wrap;"
    "font:var(--jp-ui-font-size0,11px) var(--jp-ui-font-family,sans-serif)"
)


class Gauge:
    def __init__(self, show: Callable[[dict[str, str]], None]) -> None:
        self._show = show
        self._began = time.monotonic()
        self._next_sample = self._began + _PERIOD
        self._handle: Handle | None = None
        self._on_gpu = False
        self._peak: int | None = None

    def sample(self, handle: Handle) -> int | None:
        """Where the driver does not tell this process's memory, the host's stands in."""
        self._handle = handle
        memory = handle.memory()
        if memory.gpu is not None and not self._on_gpu:
            self._on_gpu, self._peak = True, None
        used = memory.gpu if self._on_gpu else memory.host
        if used is not None:
            self._peak = max(self._peak or 0, used)
        return used

    def tick(self, handle: Handle) -> None:
        if time.monotonic() >= self._next_sample:
            used = self.sample(handle)
            self._next_sample = time.monotonic() + _PERIOD
            share = handle.plan.total_share if self._on_gpu else None
            filled = min(1.0, used / share) if used is not None and share else None
            elapsed = format_duration(round(time.monotonic() - self._began))
            self._show(line([self._where(), elapsed, self._amount(used)], filled))

    def summary(self, fate: str) -> dict[str, str]:
        elapsed = format_duration(time.monotonic() - self._began)
        peak = "" if self._peak is None else f"peak {self._amount(self._peak)}"
        return line([self._where(), elapsed, peak, fate])

    def _where(self) -> str:
        if self._handle is None:
            return ""
        grants = self._handle.plan.grants
        cards = ", ".join(f"{grant.label} as /GPU:{at}" for at, grant in enumerate(grants))
        return f"{cards or 'CPU'} {self._handle.place}".strip()

    def _amount(self, used: int | None) -> str:
        if used is None or self._handle is None:
            return ""
        if not self._on_gpu:
            return f"{format_size(used)} of host memory"
        share = self._handle.plan.total_share
        return format_size(used) + (f" of {format_size(share)}" if share else "")


def line(parts: list[str], filled: float | None = None) -> dict[str, Any]:
    """A MIME bundle of one quiet line, with a bar if `filled` is given."""
    text = " · ".join(filter(None, parts))
    bar = ""
    if filled is not None:
        bar = (
            '<span style="display:inline-block;width:90px;height:6px;margin-right:8px;'
            'border-radius:3px;overflow:hidden;background:var(--jp-layout-color3,#ccc)">'
            f'<span style="display:block;height:100%;width:{filled:.0%};'
            'background:var(--jp-brand-color1,#1976d2)"></span></span>'
        )
    markup = f'<div class="tfalloc-line" style="{_QUIET}">{bar}{html.escape(text)}</div>'
    return {"text/plain": text, "text/html": markup}
