"""Tells what shows this process's output, and draws status lines there."""

import html
import os
import sys
import sysconfig
import uuid
from collections.abc import Callable
from typing import Any, Literal

Frontend = Literal["jupyter", "terminal", "script"]
"""Jupyter, terminal IPython, or no IPython at all."""

_TEXT_STYLE = (
    "color:var(--jp-ui-font-color2,#777);margin:3px 0 0 0.6em;white-space:pre-wrap;"
    "font:var(--jp-ui-font-size0,11px) var(--jp-ui-font-family,sans-serif)"
)


def running_shell() -> Any:
    """Returns this process's IPython shell, or None. It never imports IPython."""
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None


def current_frontend() -> Frontend:
    """Returns what shows this process's output. In a worker, that is its kernel's frontend."""
    shell = running_shell()
    if shell is None:
        return "script"
    return "jupyter" if "IPKernelApp" in shell.config and hasattr(shell, "kernel") else "terminal"


def in_hidden_request() -> bool:
    """Returns whether the kernel is running code of its frontend's own, and not a user's cell.

    A variable inspector's requests are silent. VS Code's only stay out of the history.
    """
    shell = running_shell()
    if not hasattr(shell, "get_parent"):
        return False
    if not shell.get_parent():  # The kernel's start-up code, which comes before any request.
        return True
    request = shell.get_parent().get("content", {})
    # Voilà keeps the notebook's own cells out of the history.
    has_history = not os.environ.get("SERVER_SOFTWARE", "").startswith("voila")
    return bool(request.get("silent") or (has_history and request.get("store_history") is False))


def hide_frames_from_interrupts(shell: Any) -> Callable[[], None]:
    """Keeps our frames out of the traceback that an interrupt shows. Returns what undoes that.

    Any of our waits can be interrupted, and how it waited tells the user nothing.
    """
    show, is_on = shell.showtraceback, [True]

    def showtraceback(*arguments: Any, **options: Any) -> None:
        if is_on and isinstance(error := sys.exc_info()[1], KeyboardInterrupt):
            _drop_our_frames(error)
        show(*arguments, **options)

    shell.showtraceback = showtraceback
    return is_on.clear  # Another extension may have wrapped the method since.


def _drop_our_frames(error: BaseException) -> None:
    """Unlinks our frames from a traceback, and with them the libraries' that we have called."""
    ours = os.path.dirname(os.path.dirname(__file__)) + os.sep
    libraries = (ours, "<frozen ", *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))
    kept, is_inside = error.__traceback__, False
    while kept and (step := kept.tb_next):
        is_inside = step.tb_frame.f_code.co_filename.startswith(libraries if is_inside else ours)
        if is_inside:
            kept.tb_next, error.__suppress_context__ = step.tb_next, True
        else:
            kept = step


class LiveDisplay:
    """An output that is updated in place. Only Jupyter has those, so elsewhere it shows nothing."""

    def __init__(self) -> None:
        self._shell = running_shell()
        # Under %%capture the publisher has no session, and would record every update.
        session = current_frontend() == "jupyter" and getattr(
            self._shell.display_pub, "session", None
        )
        # A kernel's session refuses to send from a forked child.
        self.is_enabled = bool(session and (session.pid == os.getpid() or not session.check_pid))
        self._id: str | None = None
        self._data: dict[str, str] = {}

    def show(self, data: dict[str, str]) -> None:
        """Shows this MIME bundle in place of the last one."""
        if self.is_enabled and (self._id is None or data != self._data):
            update, self._id = self._id is not None, self._id or uuid.uuid4().hex
            self._data = data
            self._shell.display_pub.publish(data, transient={"display_id": self._id}, update=update)

    def detach(self) -> None:
        """Leaves the present output alone, so that the next `show` adds a new one."""
        self._id = None

    def erase(self) -> None:
        """Empties the output, if there is one. nbconvert would warn of one with no MIME type."""
        if self._id:
            self.show({"text/plain": "", "text/html": ""})


def status_line(parts: list[str], filled: float | None = None) -> dict[str, str]:
    """Returns the MIME bundle of one line of small text, after a bar if `filled` is given."""
    text = " · ".join(filter(None, parts))
    bar = ""
    if filled is not None:
        bar = (
            '<span style="display:inline-block;width:90px;height:6px;margin-right:8px;'
            'border-radius:3px;overflow:hidden;background:var(--jp-layout-color3,#ccc)">'
            f'<span style="display:block;height:100%;width:{filled:.0%};'
            'background:var(--jp-brand-color1,#1976d2)"></span></span>'
        )
    markup = f'<div class="tfalloc-line" style="{_TEXT_STYLE}">{bar}{html.escape(text)}</div>'
    return {"text/plain": text, "text/html": markup}
