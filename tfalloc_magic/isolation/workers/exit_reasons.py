"""Explains why a worker ended or ran out of something."""

import errno
import re
import signal
from collections.abc import Iterator
from contextlib import contextmanager

from tfalloc_magic.errors import WorkerError
from tfalloc_magic.gpus import registry
from tfalloc_magic.isolation.frameworks.tensorflow import xla_cache
from tfalloc_magic.isolation.workers.protocol import ErrorReport, Exited
from tfalloc_magic.shares.limits import thread_failure_advice
from tfalloc_magic.shares.plan import Plan

_CAUSES = {
    "SIGKILL": "Most likely the host ran out of memory, or someone killed it. "
    "Smaller batches or fewer copies of the data need less.",
    "SIGTERM": "Someone stopped it, as with kill.",
    "SIGABRT": "Native code aborted it, as TensorFlow and CUDA do after a failed check. "
    "Their last words are in the output; loglevel=info shows more.",
    "SIGSEGV": "Native code crashed. Libraries that do not match each other, such as TensorFlow "
    "and CUDA, are a common cause: try %tfalloc doctor.",
    "SIGBUS": "A mapped file has shrunk, or /dev/shm or a disk is full.",
    "SIGILL": "A library was built for instructions that this processor lacks, such as AVX.",
    "SIGFPE": "Native code divided by zero.",
    "SIGXCPU": "It used up its CPU time (ulimit -t).",
    "SIGXFSZ": "It wrote a file past the size limit (ulimit -f).",
    "SIGHUP": "Its terminal or session ended.",
}


def _killed_by(number: int, advice: str | None = None) -> str:
    name = next((known.name for known in signal.Signals if known == number), f"signal {number}")
    return f"was killed by {name} (signal {number}). {advice or _CAUSES.get(name, '')}".rstrip()


def _advice_for(text: str, plan: Plan) -> str | None:
    if advice := xla_cache.failure_advice(text):  # XLA calls a full disk "resource exhausted" too.
        return advice
    return plan.advice_for(text) or thread_failure_advice(text)


def advice_for_error(error: ErrorReport, plan: Plan) -> str | None:
    """Returns what to do about an error of the user's code, if it shows that a limit was hit."""
    return error.advice or _advice_for(f"{error.name}: {error.text}", plan)


def explain(event: Exited, pid: int, plan: Plan, recent_errors: str = "") -> str:
    """Explains the end of a worker that had started. `recent_errors` is the end of its stderr."""
    if any(note.kind == "stopped" and note.pid == pid for note in registry.read(registry.Note)):
        forced = " It did not end, so SIGKILL followed." * (event.code == -signal.SIGKILL)
        return f"The worker was stopped from the GPU sidebar, with SIGTERM.{forced}"
    if event.reason:
        return event.reason
    code, advice = event.code, _advice_for(recent_errors, plan)
    if code is None:
        return "The worker was killed by SIGKILL, because the template that it came from ended."
    if code >= 0 and event.log:
        return f"The worker failed outside your code. {advice or ''}\n{event.log}"
    if code >= 0:
        return (
            f"The worker exited with code {code}. {advice or 'Something called os._exit or exit.'}"
        )
    # What the worker printed explains a signal only if that came from within.
    crashed = -code in (signal.SIGABRT, signal.SIGSEGV)
    text = f"The worker {_killed_by(-code, advice if crashed else None)}"
    if frame := re.search(r'File "(.*)", line (\d+) in (.*)', event.log):  # From faulthandler.
        place = "the cell" if "ipykernel_" in frame[1] else frame[1]
        inside = "" if frame[3] == "<module>" else f", in {frame[3]}"
        text += f" It was at line {frame[2]} of {place}{inside}."
    return text


def explain_start(event: Exited) -> str:
    """Explains the end of a worker that never became ready."""
    code, log = event.code, event.log.strip()
    if code is None and (event.template_status or 0) > 128:  # A signal, as a shell reports it.
        code = 128 - (event.template_status or 0)
    if code is not None and code < 0:
        log = f"It {_killed_by(-code)}\n{log}"
    advice = thread_failure_advice(log)
    return "\n".join(filter(None, [f"The worker could not start. {log}".strip(), advice]))


@contextmanager
def explaining_os_errors() -> Iterator[None]:
    """Turns a failed system call on the owner's side into a WorkerError with advice."""
    try:
        yield
    except WorkerError:  # A timeout is an OSError too.
        raise
    except OSError as error:
        advice = {
            errno.EMFILE: "Close some files, or raise the limit with ulimit -n.",
            errno.ENOSPC: "Free some space, or point TMPDIR at another disk.",
            errno.ENOMEM: "The host is short of memory.",
        }.get(error.errno or 0) or thread_failure_advice(f"fork failed: {error}")
        text = f"Could not work with the worker: {error}. {advice or ''}".rstrip()
        raise WorkerError(text) from error
