"""Stays beside a command of ``tfalloc run`` to keep its log and its timeout."""

import ctypes
import os
import resource
import select
import signal
import stat
import subprocess
import threading
import time
from contextlib import suppress

from tfalloc_magic.logs import LogFile, Tail
from tfalloc_magic.notices import say
from tfalloc_magic.settings import Settings
from tfalloc_magic.shares.claims import Claim
from tfalloc_magic.shares.limits import thread_failure_advice
from tfalloc_magic.units import format_duration

TIMED_OUT = 124
"""The exit status after a timeout, as of timeout(1)."""
_GRACE = 5.0
"""Seconds between SIGTERM and SIGKILL, after a timeout."""
_PASSED_ON = ("HUP", "INT", "QUIT", "TERM", "USR1", "USR2", "ALRM", "XCPU")
_PR_SET_PDEATHSIG = 1


class _Output:
    """Copies the command's output to the log, and to where ours goes. Its thread owns the pipes."""

    def __init__(self, log: LogFile | None, tail: int | None) -> None:
        self._log = log
        # With one pipe, the two streams keep their order.
        together = os.path.samestat(os.fstat(1), os.fstat(2))
        pipes = {ours: os.pipe() for ours in ([1] if together else [1, 2])}
        self.stdout, self.stderr = pipes[1][1], pipes[1 if together else 2][1]
        self._targets = {reader: ours for ours, (reader, _) in pipes.items()}
        # A file, as under sbatch or nohup, would fill the disk that `tail` is meant to spare.
        self._held = {
            ours: Tail(tail) for ours in pipes if tail and stat.S_ISREG(os.fstat(ours).st_mode)
        }
        if self._held:
            say(f"Only the last {tail} lines of output will come here, when the command ends.")
        self._broken: set[int] = set()
        self._stop = os.pipe()
        self._thread = threading.Thread(target=self._copy, name="tfalloc-output", daemon=True)
        self.last = b""
        """The end of the output, in which to look for the cause of a failure."""

    def start(self) -> None:
        """Begins to copy. Call it once the command has its ends of the pipes."""
        for writer in {self.stdout, self.stderr}:
            os.close(writer)
        self._thread.start()

    def _copy(self) -> None:
        """Copies until the pipes close or `finish` is called."""
        readers, stop = list(self._targets), self._stop[0]
        while readers:
            ready = select.select([*readers, stop], [], [])[0]
            for reader in [reader for reader in ready if reader != stop]:
                # One read empties a pipe, so the command's last words are in this round.
                if data := os.read(reader, 1 << 20):
                    self._take(self._targets[reader], data)
                else:
                    readers.remove(reader)
            if stop in ready:  # A process that the command left behind may still hold the pipes.
                return

    def _take(self, target: int, data: bytes) -> None:
        """Logs some output, and passes it on or keeps it for the end."""
        self.last = (self.last + data[-8192:])[-8192:]
        if self._log:
            self._log.write(data)
        if target in self._held:
            self._held[target].write(data)
        else:
            self._pass_on(target, data)

    def _pass_on(self, target: int, data: bytes) -> None:
        """Writes to our own descriptor, which may be non-blocking."""
        while data and target not in self._broken:
            try:
                data = data[os.write(target, data) :]
            except BlockingIOError:
                select.select([], [target], [])
            except OSError:  # The terminal has gone, or the disk is full. The work goes on.
                self._broken.add(target)

    def finish(self) -> None:
        """Copies what is left, closes the log, and writes the output that was kept back."""
        os.close(self._stop[1])
        self._thread.join()
        if self._log:
            self._log.close()
        for target, tail in self._held.items():
            self._pass_on(target, tail.text().encode())


def watch(
    argv: list[str],
    variables: dict[str, str],
    claim: Claim,
    settings: Settings,
    log: LogFile | None,
) -> int:
    """Runs the command as a child. Returns its exit status, or dies of the signal that it did."""
    output = _Output(log, settings.tail) if log or settings.tail else None
    signals = {signal.Signals[f"SIG{name}"] for name in _PASSED_ON}
    # One that we were told to ignore, as by nohup, stays ignored.
    signals = {number for number in signals if signal.getsignal(number) != signal.SIG_IGN}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {*signals, signal.SIGCHLD})
    prctl, parent = ctypes.CDLL(None).prctl, os.getpid()

    def in_child() -> None:
        prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # The reservation dies with us, so it must too.
        if os.getppid() != parent:  # We died before that took effect.
            os._exit(1)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    child = subprocess.Popen(
        argv,
        env=variables,
        stdout=output.stdout if output else None,
        stderr=output.stderr if output else None,
        close_fds=False,
        preexec_fn=in_child,
    )
    claim.assign(child.pid)
    # A signal may reach a thread of the driver's, which does not block it.
    for number in signals:
        signal.signal(number, lambda number, _: child.send_signal(number))
    if output:
        output.start()
    timed_out = _wait(child, signals, settings.timeout)
    claim.release()
    if output:
        output.finish()
        if child.returncode and (advice := thread_failure_advice(output.last.decode("latin-1"))):
            say(advice)
    if timed_out:
        say(f"Stopped after timeout={format_duration(settings.timeout or 0)}.")
        return TIMED_OUT
    if child.returncode < 0:
        _die_of(-child.returncode)
    return child.returncode if child.returncode >= 0 else 128 - child.returncode


def _wait(
    child: subprocess.Popen[bytes], signals: set[signal.Signals], timeout: float | None
) -> bool:
    """Passes signals on until the child ends. Returns whether the timeout stopped it."""
    deadline = time.monotonic() + (timeout or float("inf"))
    timed_out = False
    while child.poll() is None:
        patience = min(0.5, max(0.0, deadline - time.monotonic()))
        info = signal.sigtimedwait({*signals, signal.SIGCHLD}, patience)
        # Ctrl-C has no sender (si_code > 0), and has reached the child already. A hang-up has none
        # either, but may reach only the leader of the terminal's session.
        number = info and (info.si_code <= 0 or info.si_signo == signal.SIGHUP) and info.si_signo
        if number and number in signals:
            child.send_signal(number)
        if time.monotonic() >= deadline:
            child.send_signal(signal.SIGKILL if timed_out else signal.SIGTERM)
            timed_out, deadline = True, time.monotonic() + _GRACE
    return timed_out


def _die_of(number: int) -> None:
    """Ends this process by a signal, with no core dump that could replace the command's."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(OSError):  # SIGKILL has no handler to reset.
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {number})
    signal.raise_signal(number)
