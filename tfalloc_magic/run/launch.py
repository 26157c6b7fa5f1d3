"""Claims a share, works out what to execute, and then becomes the command.

With ``exec`` the command keeps our pid, so signals and the exit status need no passing on. Only a
log or a timeout needs a parent that stays, which is `watch`.
"""

import os
import re
import resource
import select
import shutil
import signal
import stat
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from tfalloc_magic.errors import SettingsError, ShareError
from tfalloc_magic.run.script import VARIABLE, encode
from tfalloc_magic.settings import GpuChoice, Scope, Settings
from tfalloc_magic.shares import defaults, environment, limits
from tfalloc_magic.shares.claims import Claim, ShareRequest
from tfalloc_magic.shares.limits import thread_failure_advice
from tfalloc_magic.shares.plan import Plan
from tfalloc_magic.system import syscalls
from tfalloc_magic.system.logs import LogFile, Tail
from tfalloc_magic.system.notices import say
from tfalloc_magic.system.units import format_duration


def run(settings: Settings, command: Sequence[str]) -> int:
    """Runs the command within a share. It returns the exit status only if it stays to watch."""
    settings.only(Scope.RUN.keys, "tfalloc run")
    named_python = settings.python  # One from the defaults is no reason to refuse a command.
    settings = settings.over(defaults.in_force().pick(Scope.RUN.keys)).settled()
    argv, is_python = resolve(list(command), settings.python)
    if not is_python:
        _refuse_unenforceable(replace(settings, python=named_python), command[0])
    site = settings.path and environment.find_site(settings.path)
    if settings.nproc:
        limits.set_nproc(settings.nproc)
    log = LogFile(settings.logfile, settings.tail, say) if settings.logfile else None

    claim = ShareRequest(settings).wait(say)
    if settings.loglevel != "off" or claim.plan.note:
        say(claim.plan.describe())
    if warning := limits.nproc_warning():
        say(warning)
    logged = bool(log or settings.tail)
    watched = logged or bool(settings.timeout)
    variables = _variables(settings, claim.plan)
    folders = [site, variables.get("PYTHONPATH")]
    if not (watched or is_python):
        with suppress(OSError):  # Then the command itself keeps the reservations.
            _leave_to_keeper(claim)
    bequests = [] if watched else claim.bequeath()
    if is_python:
        folders.insert(0, environment.STARTUP)
        variables[VARIABLE] = encode(claim.plan, settings, bequests, logged)
    if any(folders):
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    if claim.plan.binds_all and not is_python:
        words = settings.pick([*Scope.SHARE.keys, "wait", "quota"]).words()
        inheritance = environment.Inheritance(os.getpid(), claim.plan.to_json(), words, True, {})
        variables |= inheritance.variables(variables.get("PYTHONPATH"))
    try:
        if watched:
            return watch(argv, variables, claim, settings, log)
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and exec keeps that.
            signal.signal(number, signal.SIG_DFL)
        os.execvpe(argv[0], argv, variables)
    except OSError as error:
        raise SettingsError(f"{argv[0]} cannot be run: {error.strerror}.") from None


def _leave_to_keeper(claim: Claim) -> None:
    """Moves the reservations to a process that keeps them until this one, as the command, ends.

    A command that is not Python cannot tell other containers how much of its share is in use. It
    would also pass the reservations on to any daemon that it leaves behind.
    """
    if not (entries := claim.reservations()):
        return
    command_ended = syscalls.pidfd_open(os.getpid())
    reader, writer = os.pipe()
    if not (child := os.fork()):
        try:
            os.setsid()
            if not os.fork():  # The command must not find a child that it did not start.
                kept = Claim(claim.plan, entries)
                os.write(writer, b"+")
                os.closerange(0, 3)
                select.select([command_ended], [], [])
                kept.release()
        finally:
            os._exit(0)
    os.close(writer)
    os.waitpid(child, 0)
    if os.read(reader, 1):
        claim.release()


def _variables(settings: Settings, plan: Plan) -> dict[str, str]:
    """Returns the command's environment."""
    variables = {**os.environ, **environment.import_environment(settings)}
    if plan.share:  # It replaces the share of the process that has started us.
        variables.pop(environment.SHARE, None)
    if plan.on_gpu:
        variables[environment.GROWTH] = str(plan.growth).lower()
    if plan.mask is not None:
        variables[environment.MASK] = plan.mask
        if defaults.in_force().gpu:  # Its numbers would mean other GPUs under the new mask.
            own = defaults.read().lines.get(defaults.VARIABLE, Settings())
            variables[defaults.VARIABLE] = Settings(gpu=GpuChoice("all")).over(own).words()
    return variables


def _refuse_unenforceable(settings: Settings, program: str) -> None:
    """Refuses the settings that need Python, for a program that is something else."""
    cap = settings.pick([name for name in ("frac", "mem", "unified") if settings.get(name)])
    if cap.given() and settings.cap != "all":  # Spelt out, since it may start no Python at all.
        raise ShareError(
            f"{cap.words()} cannot be enforced on {program}: a cap is set from inside Python. Name "
            "the script itself (-- train.py, or -- -m module; without -E, -I or -S), write "
            "cap=all to bind the Python programs that it starts, or mem=off for no cap."
        )
    if settings.python:
        raise SettingsError(f"python= has no effect on {program}. Name a Python script instead.")


_PYTHON = re.compile(r"python(3(\.\d+)?)?")


def resolve(command: list[str], python: str | None) -> tuple[list[str], bool]:
    """Returns the words to execute, and whether they start a Python that loads our start-up module.

    The command may be Python's own arguments, an interpreter, a script, or a program on PATH.
    `python` replaces the interpreter, unless the command names one by its path.
    """
    if not command:
        raise SettingsError("Name what to run, as in: tfalloc run frac=0.5 -- train.py --epochs 3")
    interpreter = environment.find_python(python) if python else sys.executable
    first = command[0]
    found = shutil.which(first)
    if first.startswith("-"):
        return [interpreter, *command], _reads_site(command)
    if _PYTHON.fullmatch(os.path.basename(first)) and (found or os.sep not in first):
        chosen = found if found and (not python or os.sep in first) else interpreter
        return [chosen, *command[1:]], _reads_site(command[1:])
    if os.path.isfile(first) and (first.endswith(".py") or (not found and _shebang(first))):
        return [interpreter, *command], True
    if not found:
        problem = "cannot be run" if os.path.exists(first) else "was not found"
        raise SettingsError(f"{first} {problem}. Give a Python script, -m MODULE, or a command.")
    if (flags := _shebang(found)) and python:
        return [interpreter, found, *command[1:]], True
    return command, bool(flags) and _reads_site(flags[1:])


def _shebang(path: str) -> list[str]:
    """Returns the interpreter and its flags, if the file is a Python program."""
    with suppress(OSError), open(path, "rb") as file:
        line = file.readline(512).decode(errors="replace")
        words = line[2:].split() if line.startswith("#!") else []
        for at, word in enumerate(words):
            if _PYTHON.fullmatch(os.path.basename(word)):
                return words[at:]
    return []


def _reads_site(arguments: list[str]) -> bool:
    """Returns whether Python will load the start-up module, which -E, -I and -S prevent."""
    words = iter(arguments)
    for word in words:
        if word == "--check-hash-based-pycs":  # The only long option with a value.
            next(words, None)
            continue
        # Plain flags, then perhaps one that takes a value, then the value if it is attached.
        if not (flags := re.fullmatch(r"-([^cmWX-]*)([cmWX]?)(.*)", word, re.DOTALL)):
            break
        if set(flags[1]) & set("EIS"):
            return False
        if flags[2] in ("c", "m"):  # The rest are the program's own arguments.
            break
        if flags[2] and not flags[3]:
            next(words, None)
    return True


TIMED_OUT = 124
"""The exit status after a timeout, as of timeout(1)."""
_GRACE = 5.0
"""Seconds between SIGTERM and SIGKILL, after a timeout."""
_PASSED_ON = ("HUP", "INT", "QUIT", "TERM", "USR1", "USR2", "ALRM", "XCPU")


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
    parent = os.getpid()

    def in_child() -> None:
        # The reservation dies with us, so the command must too.
        syscalls.signal_on_parent_death(parent, signal.SIGKILL)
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
