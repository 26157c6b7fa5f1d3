"""Makes a thread that touches the driver's unmapped pages wait for the restore.

The driver unmaps its pages while a process is suspended, and a few calls, such as `cuStreamQuery`,
then raise SIGSEGV. TensorFlow makes them even from a thread of its own. When a signal handler
returns, the instruction is tried again, so the handler need only pass the time. libc's `sleep` does
that with no compiled code of ours and without the GIL: it sleeps for 11 s, the signal's number,
unless `WAKE` cuts that short.
"""

import ctypes
import signal

WAKE = signal.SIGRTMAX - 4

_libc = ctypes.CDLL(None)
_libc.signal.argtypes = [ctypes.c_int, ctypes.c_void_p]
_SLEEP = ctypes.cast(_libc.sleep, ctypes.c_void_p)
_previous: list[ctypes.Array[ctypes.c_char]] = []


def _action() -> ctypes.Array[ctypes.c_char]:
    """Returns the present `struct sigaction` for SIGSEGV. It begins with the handler's address."""
    action = ctypes.create_string_buffer(256)
    _libc.sigaction(signal.SIGSEGV, None, action)
    return action


def _is_installed() -> bool:
    return ctypes.c_void_p.from_buffer(_action()).value == _SLEEP.value


def install() -> None:
    """Sets the handler, or sets it again if a library has since put its own in place."""
    if not _is_installed():
        _previous[:] = [_action()]
        # `getpid` does nothing. It stays for good, since a late WAKE would otherwise be fatal.
        _libc.signal(WAKE, ctypes.cast(_libc.getpid, ctypes.c_void_p))
        _libc.signal(signal.SIGSEGV, _SLEEP)


def remove() -> None:
    """Puts the previous handler back, so that a real fault is a crash again."""
    if _is_installed():
        _libc.sigaction(signal.SIGSEGV, _previous.pop(), None)
