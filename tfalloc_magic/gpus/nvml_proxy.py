"""Reads NVML through a helper process while this one is suspended.

The driver suspends a process's connection to NVML along with its GPU state, and a call then waits
for the restore. Yet a widget, or a look at the share, must neither hang nor need the GPU back.
"""

import os
import pickle
import subprocess
import threading
from collections.abc import Callable

from tfalloc_magic.boot import boot_command
from tfalloc_magic.gpus.model import Snapshot


class _Proxy:
    """Sends each reading either to NVML itself or to the helper, which it starts when needed."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._python: str | None = None
        """The helper's interpreter, while readings go to the helper."""
        self._helper: subprocess.Popen[bytes] | None = None

    @property
    def is_engaged(self) -> bool:
        """Whether this process is suspended, or on its way into or out of that."""
        return self._python is not None

    def engage(self, python: str) -> None:
        """Sends readings to the helper. Returns once no other thread is inside NVML."""
        with self._lock:
            self._python = python

    def disengage(self) -> None:
        """Sends readings to NVML again. The helper stays for the next suspension."""
        self._python = None

    def read(self, directly: Callable[..., Snapshot], *, sensors: bool) -> Snapshot:
        """Returns what `directly(sensors=sensors)` gives in a process that is not suspended."""
        with self._lock:
            if not (python := self._python):
                return directly(sensors=sensors)
            try:
                return self._ask(python, sensors)
            except (OSError, EOFError) as error:
                return Snapshot(
                    error=f"A suspended process's helper cannot read the GPUs: {error}."
                )

    def _ask(self, python: str, sensors: bool) -> Snapshot:
        # The helper is put back only after a whole exchange, or a late answer would be misread.
        helper, self._helper = self._helper, None
        if helper is None or helper.poll() is not None:
            helper = subprocess.Popen(
                boot_command(python, "gpus.nvml", {}),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                start_new_session=True,  # Jupyter interrupts the kernel's process group.
            )
        assert helper.stdin and helper.stdout
        try:
            os.write(helper.stdin.fileno(), bytes([sensors]))
            snapshot: Snapshot = pickle.load(helper.stdout)
        except BaseException:
            with helper:
                helper.kill()
            raise
        self._helper = helper
        return snapshot


proxy = _Proxy()
if hasattr(os, "register_at_fork"):  # Windows has no fork.
    os.register_at_fork(after_in_child=lambda: _Proxy.__init__(proxy))
