"""Finds out whether any browser still shows a widget.

ipywidgets has each view add one to a count, and take it away when it is removed. A page that is
closed or reloaded takes nothing away, so the count stays too high. A *roll call* settles it: a
hidden child is put into the widget, and every view that still exists shows that, and so counts it.
"""

import time
from collections.abc import Callable
from typing import Any

import ipywidgets

from tfalloc_magic.ipython_compat.names import VIEW_COUNT
from tfalloc_magic.private_names import optional

_CALL_SECONDS = 15.0
_PATIENCE = 5
"""How many refreshes may pass without an answer, while the kernel is free to take one."""


class Viewers:
    """The views of one widget, which must have `box` among its children."""

    def __init__(self, on_return: Callable[[], None]) -> None:
        self.box, self.child = ipywidgets.Box(), ipywidgets.HTML()
        self.box.layout.display = "none"
        self.are_gone = False
        self._on_return = on_return
        self._next_call = float("inf")  # Not every frontend counts views, so one must show that.
        self._unanswered = 0

    def follow(self, widget: Any) -> None:
        """Has the browser count the views of the widget."""
        with optional("the monitor keeps refreshing after its output is cleared"):
            for counted in (widget, self.child):
                VIEW_COUNT.set(counted, 0)
                counted.observe(self._on_count, VIEW_COUNT.name)

    def _on_count(self, change: Any) -> None:
        if (change.new or 0) > (change.old or 0):
            self.are_gone, self._unanswered = False, 0
            self._next_call = time.monotonic() + _CALL_SECONDS
            self.box.children = ()
            self._on_return()
        elif change.owner is not self.child:
            self.are_gone, self._next_call = not change.new, 0

    def check(self, kernel_is_busy: bool) -> None:
        """Calls the roll when that is due, and sets `are_gone` if nobody has answered."""
        if self.box.children:
            self._unanswered += not kernel_is_busy
            self.are_gone |= self._unanswered > _PATIENCE
        elif time.monotonic() > self._next_call:
            self.box.children = (self.child,)
