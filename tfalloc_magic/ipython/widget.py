"""Shows the live widget of `%tfalloc monitor`.

A thread sends the updates, so they arrive while a cell runs. Clicks would not reach a busy kernel,
so the widget has no buttons: actions belong to the sidebar.

A widget leaves nothing readable in a saved notebook. So a static view follows it as a second
output, and each of the two carries a style that hides the other: the static view shows only when
the widget cannot.
"""

from collections import deque
from threading import Event, RLock, Thread
from typing import Any

import ipywidgets
from IPython.core.getipython import get_ipython
from IPython.display import display

from tfalloc_magic.gpus.model import Snapshot
from tfalloc_magic.gpus.sampler import snapshot
from tfalloc_magic.ipython_compat.names import VIEW_COUNT
from tfalloc_magic.monitor import html, static_view, text
from tfalloc_magic.monitor.view_model import Place, View
from tfalloc_magic.private_names import optional

_REFRESH_SECONDS = 1.0
_HISTORY_SAMPLES = 120
_HIDE_DEAD_WIDGET = (
    "<style>.jp-OutputArea-child:has(+ * .tfm-static):not(:has(.tfm-live)) {display: none}</style>"
)

_monitor: "_Monitor | None" = None


def show_monitor() -> None:
    """Shows a new live widget. A kernel has only one, so the one before becomes a static view."""
    global _monitor
    close_monitor()
    if getattr(get_ipython(), "kernel", None) is None:
        print(text.plain(View(snapshot())))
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
        self._table, self._notices, style = (ipywidgets.HTML() for _ in range(3))
        self._root = ipywidgets.VBox([style, self._places, self._table, self._notices])
        self._root.add_class("tfm").add_class("tfm-live")
        self._static_class = f"tfm-static-{self._root.model_id}"
        style.value = f"{html.style()}<style>.{self._static_class} {{display: none}}</style>"
        self._show(snapshot())
        self._root.observe(self._on_visibility, "comm")
        with optional("the monitor keeps refreshing after its output is cleared"):
            VIEW_COUNT.set(self._root, 0)
            self._root.observe(self._on_visibility, VIEW_COUNT.name)
        self._live_output = display(self._root, display_id=True)
        self._static_output = display(self._static_bundle(), raw=True, display_id=True)
        self._start()

    def _static_bundle(self) -> dict[str, str]:
        """Returns the static view of the latest snapshot, marked so that the widget can hide it."""
        bundle = static_view.bundle(self._latest)
        marked = f'<div class="tfm-static {self._static_class}">{bundle["text/html"]}</div>'
        return {**bundle, "text/html": _HIDE_DEAD_WIDGET + marked}

    def _start(self) -> None:
        self._halt = Event()  # A new one, since the last thread may not have ended yet.
        Thread(target=self._refresh, args=[self._halt], name="tfalloc-monitor", daemon=True).start()

    def _refresh(self, halt: Event) -> None:
        """Runs as the thread tfalloc-monitor, which owns the widgets' values until it is halted."""
        while not halt.wait(_REFRESH_SECONDS):
            latest = snapshot()
            with self._lock:
                if not halt.is_set():
                    self._show(latest)

    def _on_visibility(self, change: Any) -> None:
        """Halts when the widget is closed or its output cleared; resumes if it is shown again."""
        with self._lock:
            if self._root.comm is None or not change.new:
                self._halt.set()
            elif self._halt.is_set():
                self._start()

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

    def close(self) -> None:
        """Removes the widget, which uncovers the static view, and brings that up to date."""
        with self._lock:
            self._halt.set()
            _close(self._root)
        self._live_output.update({"text/plain": ""}, raw=True)
        self._static_output.update(self._static_bundle(), raw=True)
