"""Why a worker ended or ran out of something, in words."""

from __future__ import annotations

import errno
import json
import re
import signal
from typing import Any

from tfalloc_magic.shares.limits import thread_failure_advice
from tfalloc_magic.shares.plan import Plan
from tfalloc_magic.workers.channel import Message

_CAUSES = {
    "SIGKILL": "Most likely the host ran out of memory, or someone killed it. "
    "Smaller batches or fewer copies of the data need less.",
    "SIGTERM": "Someone stopped it, from the GPU sidebar or with kill.",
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
_OUT_OF_GPU_MEMORY = re.compile(
    r"ResourceExhaustedError|RESOURCE_EXHAUSTED|OOM when allocating|CUDA_ERROR_OUT_OF_MEMORY"
    r"|Dst tensor is not initialized|CUBLAS_STATUS_ALLOC_FAILED|CUDNN_STATUS_ALLOC_FAILED"
)


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def _by_signal(number: int, advice: str | None = None) -> str:
    name = _signal_name(number)
    return f"was killed by {name} (signal {number}). {advice or _CAUSES.get(name, '')}".rstrip()


def _template_end(event: Message) -> tuple[int | None, str]:
    """The template's exit code, as its warden reports it, and the end of its log."""
    try:
        code, log = json.loads(event.data["log"])
    except ValueError:
        return None, event.data["log"]
    return code, log.strip()


def advice_for(text: str, plan: Plan) -> str | None:
    """What to do about an error or a log that shows a limit was reached."""
    if plan.on_gpu and _OUT_OF_GPU_MEMORY.search(text):
        return plan.out_of_memory_advice()
    return thread_failure_advice(text)


def advice_for_error(error: dict[str, Any], plan: Plan) -> str | None:
    return advice_for(f"{error['ename']}: {error['evalue']}", plan)


def explain(event: Message, plan: Plan, recent_errors: str) -> str:
    """For the `exit` event of a worker that was at work."""
    if "reason" in event.data:
        return str(event.data["reason"])
    code = event.data["code"]
    advice = advice_for(recent_errors, plan)
    if code is None:
        return "The worker was killed by SIGKILL, because the template that it came from ended."
    if code >= 0 and event.data["crash"]:
        return f"The worker failed outside your code. {advice or ''}\n{event.data['crash']}"
    if code >= 0:
        return (
            f"The worker exited with code {code}. {advice or 'Something called os._exit or exit.'}"
        )
    own_doing = -code in (signal.SIGABRT, signal.SIGSEGV)
    text = f"The worker {_by_signal(-code, advice if own_doing else None)}"
    if frame := re.search(r'File "(.*)", line (\d+) in (.*)', event.data["crash"]):
        place = "the cell" if "ipykernel_" in frame[1] else frame[1]
        inside = "" if frame[3] == "<module>" else f", in {frame[3]}"
        text += f" It was at line {frame[2]} of {place}{inside}."
    return text


def refused(event: Message) -> bool:
    """Whether a template gave up by itself, so that another would too."""
    return event.data["code"] is None and _template_end(event)[0] in (1, 2)


def explain_start(event: Message) -> str:
    """For the `exit` event of a worker that never became ready."""
    code, log = event.data["code"], event.data.get("crash", "")
    if code is None:
        code, log = _template_end(event)
        if code is not None and code > 128:
            code = 128 - code
    if code is not None and code < 0:
        log = f"It {_by_signal(-code)}\n{log}"
    advice = thread_failure_advice(log)
    return "\n".join(filter(None, [f"The worker could not start. {log}".strip(), advice]))


def explain_own(error: OSError) -> str:
    """For a system call that failed on our side."""
    advice = {
        errno.EMFILE: "Close some files, or raise the limit with ulimit -n.",
        errno.ENOSPC: "Free some space, or point TMPDIR at another disk.",
        errno.ENOMEM: "The host is short of memory.",
    }.get(error.errno or 0) or thread_failure_advice(f"fork failed: {error}")
    return f"Could not work with the worker: {error}. {advice or ''}".rstrip()
