"""Measures a cell's worker for its status line: where it runs, for how long, and its memory."""

import time

from tfalloc_magic.frontend import status_line
from tfalloc_magic.units import format_duration, format_size
from tfalloc_magic.workers.handle import Handle


class Gauge:
    """Follows a worker's GPU memory or, where the driver does not tell that, its host memory."""

    def __init__(self) -> None:
        self._began = time.monotonic()
        self._handle: Handle | None = None
        self._on_gpu = False
        self._peak: int | None = None

    def sample(self, handle: Handle) -> int | None:
        """Returns the bytes in use now, and notes the peak."""
        self._handle = handle
        memory = handle.memory()
        if memory.gpu is not None and not self._on_gpu:
            self._on_gpu, self._peak = True, None
        used = memory.gpu if self._on_gpu else memory.host
        if used is not None:
            self._peak = max(self._peak or 0, used)
        return used

    def live(self, handle: Handle) -> dict[str, str]:
        """Returns the line for a cell that is running."""
        used = self.sample(handle)
        share = handle.plan.total_share if self._on_gpu else None
        filled = min(1.0, used / share) if used is not None and share else None
        elapsed = format_duration(round(self.elapsed()))
        return status_line([self._where(), elapsed, self._amount(used)], filled)

    def elapsed(self) -> float:
        """Returns the seconds since the cell began."""
        return time.monotonic() - self._began

    def summary(self, outcome: str, remark: str = "") -> dict[str, str]:
        """Returns the line for an ended cell. `outcome` is "kept", "held" or "released"."""
        elapsed = format_duration(self.elapsed())
        peak = "" if self._peak is None else f"peak {self._amount(self._peak)}"
        return status_line([self._where(), elapsed, peak, outcome, remark])

    def _where(self) -> str:
        if self._handle is None:
            return ""
        grants = self._handle.plan.grants
        gpus = ", ".join(f"{grant.label} as /GPU:{at}" for at, grant in enumerate(grants))
        return f"{gpus or 'CPU'} {self._handle.place}".strip()

    def _amount(self, used: int | None) -> str:
        if used is None or self._handle is None:
            return ""
        if not self._on_gpu:
            return f"{format_size(used)} of host memory"
        share = self._handle.plan.total_share
        return format_size(used) + (f" of {format_size(share)}" if share else "")
