"""Shows the live widget of `%tfalloc monitor`.

A thread sends the updates, so they arrive while a cell runs. Clicks would not reach a busy kernel,
so the widget has no buttons: actions belong to the sidebar.

A widget leaves nothing readable in a saved notebook. So a static view follows it as a second
output, and each of the two carries a style that hides the other: the static view shows only when
the widget cannot.

Jupyter counts every update as activity of the kernel. So that an idle kernel can be culled, the
thread ends when no browser shows the widget, or no cell has run for an hour.
"""

import time
from collections import deque
from collections.abc import Callable
from threading import Event, RLock, Thread
from typing import Any, cast

import ipywidgets
from IPython.core.getipython import get_ipython
from IPython.display import display

from tfalloc_magic.gpus.model import Snapshot
from tfalloc_magic.gpus.sampler import settled_snapshot, snapshot
from tfalloc_magic.monitor import html, terminal
from tfalloc_magic.monitor.view_model import Place, View
from tfalloc_magic.system.ipython_compat import VIEW_COUNT
from tfalloc_magic.system.private_names import optional
from tfalloc_magic.system.tracker import Request, tracker

_REFRESH_SECONDS = 1.0
_CLOCK_SECONDS = 2.0
"""How often the time is sent. The browser marks the widget as not live once the times stop."""
_UNATTENDED_SECONDS = 3600.0
_HISTORY_SAMPLES = 120
_WIDGET_TYPE = "application/vnd.jupyter.widget-view+json"
_HIDE_DEAD_WIDGET = (
    "<style>.jp-OutputArea-child:has(+ * .tfm-static):not(:has(.tfm-widget)) {display:none}</style>"
)

_monitor: "_Monitor | None" = None


def show_monitor() -> None:
    """Shows a new live widget. A kernel has only one, so the one before becomes a static view."""
    global _monitor
    close_monitor()
    if getattr(get_ipython(), "kernel", None) is None:
        print(terminal.plain(View(settled_snapshot())))
        print("\nA terminal cannot show the live widget. Run `tfalloc status --watch` beside it.")
        return
    _monitor = _Monitor()


def close_monitor() -> None:
    """Turns the live widget, if there is one, into a static view of its last snapshot."""
    global _monitor
    if _monitor:
        _monitor.close()
        _monitor = None


def _close(widget: Any) -> None:
    """Closes a widget and all its parts, each of which ipywidgets keeps until it is closed."""
    for part in (*getattr(widget, "children", ()), getattr(widget, "style", None), widget.layout):
        if hasattr(part, "layout"):
            _close(part)
        elif part is not None:
            part.close()
    widget.close()


class _PlacePanel:
    """The heading, the bar and the chart of one GPU, or of the host."""

    def __init__(self) -> None:
        self._heading, self._bar, self._history = (ipywidgets.HTML() for _ in range(3))
        self.box = ipywidgets.GridBox([self._heading, self._bar, self._history])
        self.box.add_class("tfm-place")
        self._memory: deque[int | None] = deque(maxlen=_HISTORY_SAMPLES)
        self._load: deque[int | None] = deque(maxlen=_HISTORY_SAMPLES)

    def show(self, place: Place) -> None:
        """Draws the place, and adds it to the chart. A widget sends only a value that changed."""
        self._memory.append(None if place.percent_used is None else round(place.percent_used))
        self._load.append(place.load)
        self._heading.value = html.heading(place)
        self._bar.value = html.bar(place)
        self._history.value = html.history(self._memory, self._load)


class _Monitor:
    """A live widget, its static view, and the thread that refreshes the widget while it shows."""

    def __init__(self) -> None:
        self._lock = RLock()
        self._halt = Event()
        self._panels: dict[str, _PlacePanel] = {}
        self._places = ipywidgets.VBox()
        self._shell = cast(Any, get_ipython())
        self._last_cell, self._next_clock = time.monotonic(), 0.0
        self._viewers = Viewers(on_return=self._resume)
        style, self._clock, self._table, self._notices = (ipywidgets.HTML() for _ in range(4))
        self._clock.add_class("tfm-clock")
        parts = [style, self._clock, self._places, self._table, self._notices, self._viewers.box]
        self._root = ipywidgets.VBox(parts)
        self._root.add_class("tfm").add_class("tfm-widget")
        self._static_class = f"tfm-static-{self._root.model_id}"
        style.value = f"{html.style()}<style>.{self._static_class} {{display: none}}</style>"
        self._show(settled_snapshot())
        self._viewers.follow(self._root)
        # An untrusted notebook shows an output's plain text, which would be the widget's repr.
        view = {"version_major": 2, "version_minor": 0, "model_id": self._root.model_id}
        live = {"text/plain": "", _WIDGET_TYPE: view}
        self._live_output = display(live, raw=True, display_id=True)
        self._static_output = display(self._static_bundle(), raw=True, display_id=True)
        tracker.attach(self._shell)
        self._stop_listening = tracker.listen(self._before_request)
        self._halt.set()
        self._resume()

    def _static_bundle(self) -> dict[str, str]:
        """Returns the static view of the latest snapshot, marked so that the widget can hide it."""
        bundle = html.bundle(self._latest)
        marked = f'<div class="tfm-static {self._static_class}">{bundle["text/html"]}</div>'
        return {**bundle, "text/html": _HIDE_DEAD_WIDGET + marked}

    def _before_request(self, request: Request) -> None:
        if request.kind == "cell":
            self._resume()

    def _resume(self, *_: Any) -> None:
        """Notes that the user is there, and starts the thread if the widget is on show."""
        with self._lock:
            self._last_cell = time.monotonic()
            if self._halt.is_set() and not self._has_no_view():
                self._halt, self._next_clock = Event(), 0.0  # The last thread may not have ended.
                name = "tfalloc-monitor"
                Thread(target=self._refresh, args=[self._halt], name=name, daemon=True).start()

    def _has_no_view(self) -> bool:
        return self._root.comm is None or self._viewers.are_gone

    def _refresh(self, halt: Event) -> None:
        """Runs as the thread tfalloc-monitor, which owns the widgets' values until it is halted."""
        while not halt.wait(_REFRESH_SECONDS):
            latest = snapshot()
            with self._lock:
                if is_busy := tracker.is_serving("cell"):
                    self._last_cell = time.monotonic()
                if halt.is_set() or self._has_no_view():
                    halt.set()
                elif time.monotonic() > self._last_cell + _UNATTENDED_SECONDS:
                    self._clock.value = html.clock(self._latest, paused=True)
                    halt.set()
                else:
                    self._viewers.check(is_busy)
                    self._show(latest)

    def _show(self, latest: Snapshot) -> None:
        """Draws a snapshot. Panels come and go with a driver's outage, and with MIG slices."""
        self._latest = latest
        view = View(latest)
        unused, self._panels = self._panels, {}
        for place in view.places:
            label = place.label
            self._panels[label] = unused.pop(label) if label in unused else _PlacePanel()
            self._panels[label].show(place)
        self._places.children = tuple(panel.box for panel in self._panels.values())
        for panel in unused.values():
            _close(panel.box)
        self._table.value = html.table(view)
        self._notices.value = html.notices(view)
        if time.monotonic() > self._next_clock:
            self._next_clock = time.monotonic() + _CLOCK_SECONDS
            self._clock.value = html.clock(latest)

    def close(self) -> None:
        """Removes the widget, which uncovers the static view, and brings that up to date."""
        with self._lock:
            self._halt.set()
            _close(self._root)
            _close(self._viewers.child)
        self._stop_listening()
        self._live_output.update({"text/plain": ""}, raw=True)
        self._static_output.update(self._static_bundle(), raw=True)


_CALL_SECONDS = 15.0
_PATIENCE = 5
"""How many refreshes may pass without an answer, while the kernel is free to take one."""


class Viewers:
    """Finds out whether any browser still shows a widget, which must have `box` as a child.

    ipywidgets has each view add one to a count, and take one away when the view is removed. A page
    that is closed or reloaded takes nothing away, so the count stays too high. A *roll call*
    corrects that: a hidden child is put into the widget, and each view that still exists counts it.
    """

    def __init__(self, on_return: Callable[[], None]) -> None:
        self.box, self.child = ipywidgets.Box(), ipywidgets.HTML()
        self.box.layout.display = "none"
        self.are_gone = False
        self._on_return = on_return
        self._next_call = float("inf")  # No call until the frontend shows that it counts views.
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
