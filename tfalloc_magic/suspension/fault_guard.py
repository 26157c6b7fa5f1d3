"""Makes a thread that touches the driver's unmapped pages wait for the restore.

The driver unmaps its pages while a process is suspended, and a few calls, such as `cuStreamQuery`,
then raise SIGSEGV. TensorFlow makes them even from a thread of its own. When a signal handler
returns, the instruction is tried again, so the handler need only pass the time. libc's `sleep` does
that with no compiled code of ours and without the GIL: it sleeps for 11 s, the signal's number.

The guardian gets a thread out of such a wait, or out of one in the driver, with these signals.
"""

import ctypes
import faulthandler
import signal
import struct
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

WAKE = signal.SIGRTMAX - 4
"""The process is restored. Its handler does nothing, but the sleep ends."""
CRASH = signal.SIGRTMAX - 5
"""The fault was a real one. Its handler is at no valid address, and a second fault is fatal."""
ABANDON = signal.SIGRTMAX - 6
"""The call can never end. Its handler is Python, which goes on from there and never returns."""

_SA_SIGINFO = 4  # It leaves the fault's address on the stack, where the guardian can read it.
_libc = ctypes.CDLL(None)
_SLEEP = ctypes.cast(_libc.sleep, ctypes.c_void_p).value
_faulthandler: dict[str, Any] = {}
"""The functions of `faulthandler`, while ours stand in for them."""
_previous: list[ctypes.Array[ctypes.c_char]] = []
_postponed: list[tuple[str, Any, Any]] = []
_callbacks: list[object] = []


def _set_handler(number: int, handler: Any) -> ctypes.Array[ctypes.c_char]:
    """Returns the `struct sigaction` that was in place. It begins with the handler's address."""
    address, previous = ctypes.cast(handler, ctypes.c_void_p).value, ctypes.c_buffer(256)
    _libc.sigaction(number, struct.pack("P128xi116x", address, _SA_SIGINFO), previous)
    return previous


def _is_installed() -> bool:
    _libc.sigaction(signal.SIGSEGV, None, action := ctypes.c_buffer(256))
    return ctypes.c_void_p.from_buffer(action).value == _SLEEP


def install(on_abandon: Callable[[], object]) -> None:
    """Sets the guard, or sets it again if a library has since put its own handler in place."""
    if not _callbacks:  # These stay for good, since a late signal would otherwise be fatal.
        _callbacks.append(ctypes.CFUNCTYPE(None)(on_abandon))
        for number, handler in {WAKE: _libc.getpid, CRASH: 8, ABANDON: _callbacks[0]}.items():
            _set_handler(number, handler)
    if not _is_installed():
        _previous[:] = [_set_handler(signal.SIGSEGV, _SLEEP)]
    if not _faulthandler:  # `enable` would replace the guard, which must never be absent.
        stand_ins = {name: partial(_postpone, name) for name in ("enable", "disable")}
        for name, stand_in in {**stand_ins, "is_enabled": _will_be_enabled}.items():
            _faulthandler[name] = vars(faulthandler)[name]
            setattr(faulthandler, name, stand_in)


def _postpone(name: str, *args: Any, **kwargs: Any) -> None:
    _postponed.append((name, args, kwargs))
    if not _faulthandler:  # The code has kept the stand-in since the guard went.
        remove()


def _will_be_enabled() -> bool:
    if _postponed:
        return _postponed[-1][0] == "enable"
    return bool(_faulthandler.get("is_enabled", faulthandler.is_enabled)())


def remove() -> None:
    """Puts the previous handler back, so that a real fault is a crash again."""
    if _is_installed():
        _libc.sigaction(signal.SIGSEGV, _previous.pop(), None)
    vars(faulthandler).update(_faulthandler)
    _faulthandler.clear()
    while _postponed:
        name, args, kwargs = _postponed.pop(0)
        with suppress(Exception):  # Its file may have been closed since.
            getattr(faulthandler, name)(*args, **kwargs)
