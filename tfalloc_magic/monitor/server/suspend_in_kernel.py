"""Runs in a kernel for the sidebar's Suspend and Resume. The server sends this file's text.

The kernel's environment may lack this package, so the top of this file imports none of ours.
"""

import importlib.util
import os
import sys
import time
from typing import Any

BUSY = "The kernel is busy. Try again when its cell has ended."
PAYLOAD = "tfalloc_suspend"
"""The source of the reply's payload. A value would go through the user's own formatters."""

_PACKAGE = "tfalloc_magic"
_SUSPENSION = f"{_PACKAGE}.suspension.kernel"


class _Refusal(Exception):
    """A reason for the user, from before `TfallocError` can be imported."""


def main(action: str, servers_copy: str, servers_python: str, deadline: float) -> None:
    """Acts, and puts the outcome in the reply. `servers_copy` is the package's __init__.py."""
    from IPython.core.getipython import get_ipython  # Late: the server imports this file too.

    shell: Any = get_ipython()
    try:
        # A cell got in first, and its user no longer expects a suspension at its end.
        if time.time() > deadline:
            raise _Refusal(BUSY)
        _load_package(servers_copy, servers_python)
        kernel = importlib.import_module(_SUSPENSION)
        text = kernel.suspend_now() if action == "suspend" else kernel.resume_now() or "Resumed."
        outcome = {"refused": False, "text": text}
    # IPython would keep any error, an interrupt too, in place of the one that %debug is to show.
    except BaseException as error:
        outcome = {"refused": True, "text": _reason(error)}
    shell.payload_manager.write_payload({"source": PAYLOAD, **outcome})


def _load_package(servers_copy: str, servers_python: str) -> None:
    """Loads the server's copy if the kernel has none, without adding its folder to the path."""
    own = importlib.util.find_spec(_PACKAGE)
    if own and own.origin:  # A mere folder of that name, such as a checkout, has no origin.
        return
    if not os.access(servers_copy, os.R_OK):
        raise _Refusal(f"This kernel cannot read the server's {_PACKAGE}. Install it there too.")
    spec = importlib.util.spec_from_file_location(_PACKAGE, servers_copy)
    assert spec is not None and spec.loader is not None
    sys.modules[_PACKAGE] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[_PACKAGE])
    # The guardian needs NVML's bindings, which an environment without this package seldom has.
    link: Any = importlib.import_module(f"{_PACKAGE}.suspension.guardian_link")
    link.GuardianLink.python = servers_python


def _reason(error: BaseException) -> str:
    """Returns what to tell the user about an error."""
    if isinstance(error, (_Refusal, getattr(sys.modules.get(_PACKAGE), "TfallocError", _Refusal))):
        return str(error)
    if isinstance(error, KeyboardInterrupt):
        return "The kernel was interrupted."
    if isinstance(error, ModuleNotFoundError) and (name := error.name):
        return f"This kernel lacks {name}. Install it for {sys.executable}."
    return f"That failed: {type(error).__name__}: {error}"
