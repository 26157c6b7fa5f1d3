"""`%tfalloc monitor`: the live widget.

A thread sends the updates, so they arrive while a cell runs. Clicks would not reach a busy kernel,
so the widget has no buttons: actions belong to the sidebar.

A widget leaves nothing readable in a saved notebook. So a still follows it as a second output, and
each of the two carries a style that hides the other: the still shows only when the widget cannot.
"""

from __future__ import annotations

import threading
from collections import deque
from typing import Any

import ipywidgets
from IPython.core.getipython import get_ipython
from IPython.display import display

from tfalloc_magic.gpus.model import Snapshot
from tfalloc_magic.gpus.sampler import snapshot
from tfalloc_magic.monitor import html
from tfalloc_magic.monitor.bars import Bar, Colours, bars
from tfalloc_magic.monitor.static_view import bundle

_INTERVAL = 1.0
_HISTORY = 120
_HIDE_DEAD_WIDGET = (
    "<style>.jp-OutputArea-child:has(+ * .tfm-still):not(:has(.tfm-live)) {display: none}</style>"
)

_monitor: _Monitor | None = None


def show_monitor() -> None:
    """Shows a new monitor. The one before it becomes a still."""
    global _monitor
    close_monitor()
    if getattr(get_ipython(), "kernel", None) is None:
        print(bundle(snapshot())["text/plain"])
        print("\nA terminal cannot show the live widget. Run `tfalloc status --watch` beside it.")
        return
    _monitor = _Monitor()


def close_monitor() -> None:
    global _monitor
    if _monitor:
        _monitor.close()
        _monitor = None


def _close(widget: Any) -> None:
    """ipywidgets keeps every part in a registry until that part itself is closed."""
    for part in (*getattr(widget, "children", ()), getattr(widget, "style", None), widget.layout):
        if hasattr(part, "layout"):
            _close(part)
        elif part is not None:
            part.close()
    widget.close()


class _CardView:
    def __init__(self) -> None:
        self._heading, self._strip, self._history = (ipywidgets.HTML() for _ in range(3))
        self.box = ipywidgets.GridBox([self._heading, self._strip, self._history])
        self.box.add_class("tfm-card")
        self._memory: deque[int | None] = deque(maxlen=_HISTORY)
        self._load: deque[int | None] = deque(maxlen=_HISTORY)

    def show(self, bar: Bar, colours: Colours) -> None:
        used = None if bar.used is None or not bar.total else round(100 * bar.used / bar.total)
        self._memory.append(used)
        self._load.append(bar.load)
        # A widget sends a value only if it differs from the last.
        self._heading.value = html.heading(bar)
        self._strip.value = html.strip(bar, colours)
        self._history.value = html.history(self._memory, self._load)


class _Monitor:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._halt = threading.Event()
        self._views: dict[str, _CardView] = {}
        self._cards = ipywidgets.VBox()
        self._table, self._notices, style = (ipywidgets.HTML() for _ in range(3))
        # A count that is not None makes the browser report how many views it shows.
        self._root = ipywidgets.VBox(
            [style, self._cards, self._table, self._notices], _view_count=0
        )
        self._root.add_class("tfm").add_class("tfm-live")
        self._still_class = f"tfm-still-{self._root.model_id}"
        style.value = f"{html.style()}<style>.{self._still_class} {{display: none}}</style>"
        self._show(snapshot())
        self._root.observe(self._on_change, names=["_view_count", "comm"])
        self._output = display(self._root, display_id=True)
        self._still = display(self._still_bundle(), raw=True, display_id=True)
        self._start()

    def _still_bundle(self) -> dict[str, str]:
        still = bundle(self._latest)
        marked = f'<div class="tfm-still {self._still_class}">{still["text/html"]}</div>'
        return {**still, "text/html": _HIDE_DEAD_WIDGET + marked}

    def _start(self) -> None:
        self._halt = threading.Event()
        threading.Thread(
            target=self._follow, args=[self._halt], name="tfalloc-monitor", daemon=True
        ).start()

    def _follow(self, halt: threading.Event) -> None:
        """The thread tfalloc-monitor: it owns the widgets' values until it is halted."""
        while not halt.wait(_INTERVAL):
            latest = snapshot()
            with self._lock:
                if not halt.is_set():
                    self._show(latest)

    def _on_change(self, _: object) -> None:
        """Halts when the widget is closed or its output cleared; resumes if it is shown again."""
        with self._lock:
            if self._root.comm is None or not self._root._view_count:
                self._halt.set()
            elif self._halt.is_set():
                self._start()

    def _show(self, latest: Snapshot) -> None:
        self._latest = latest
        colours = Colours(latest)
        before, self._views = self._views, {}
        for bar in bars(latest):
            view = self._views[bar.label] = (
                before.pop(bar.label) if bar.label in before else _CardView()
            )
            view.show(bar, colours)
        self._cards.children = tuple(view.box for view in self._views.values())
        for gone in before.values():
            _close(gone.box)
        self._table.value = html.table(latest, colours)
        self._notices.value = html.notices(latest)

    def close(self) -> None:
        with self._lock:
            self._halt.set()
            _close(self._root)
        self._output.update({"text/plain": ""}, raw=True)
        self._still.update(self._still_bundle(), raw=True)
