"""Explains why Slurm ended a job or did not start it, from what srun has printed."""

import re

# What srun prints when Slurm ends a job, with the job's state and what that means.
_ENDINGS = {
    r"DUE TO TIME LIMIT|exceeded its time limit": (
        "TIMEOUT",
        'it reached its time limit. Ask for more with srun="--time=MINUTES"',
    ),
    r"oom[-_]kill|Out Of Memory|exceeded (job |step |virtual )?memory limit": (
        "OUT_OF_MEMORY",
        'it used more memory than it had asked for. Ask for more with srun="--mem=SIZE"',
    ),
    r"DUE TO PREEMPTION": ("PREEMPTED", "a job of higher priority took its place"),
    r"DUE TO NODE FAILURE|Node failure": ("NODE_FAIL", "its node failed"),
    # srun says that it has aborted or terminated a step after any failure, so that is no sign.
    r"CANCELLED AT|Job allocation \d+ has been revoked": (
        "CANCELLED",
        "someone cancelled it, as with scancel",
    ),
}
_LAUNCH_FAILURE = re.compile(r"launch .*failed|Unable to (create step|allocate resources)")
_ROUTINE = re.compile(r"Job step aborted|queued and waiting|has been allocated resources")


def state_and_cause(job: str, log: str) -> str | None:
    """Returns how Slurm ended the job, if the log shows that it did."""
    if _LAUNCH_FAILURE.search(log):  # Slurm cleans up after it in the words of a cancellation.
        return None
    for pattern, (state, meaning) in _ENDINGS.items():
        if re.search(pattern, log, re.IGNORECASE):
            return f"Slurm ended {job} as {state}: {meaning}.\n{_own_words(log)}"
    return None


def failure(job: str, log: str, has_started: bool) -> str:
    """Returns Slurm's own words for any other end, with advice where they are hard to act on."""
    reason = f"Slurm {'ended' if has_started else 'could not run'} {job}:\n{_own_words(log)}"
    if "execve()" in log or "can't open file" in log:
        reason += "\nThe node must see this Python and tfalloc_magic at the same paths."
    elif re.search(r"gres|generic resource|node configuration", log, re.IGNORECASE):
        reason += "\nA worker asks for one GPU unless gpu= says otherwise, as in gpu=none."
    return reason


def _own_words(log: str) -> str:
    lines = dict.fromkeys(line for line in log.splitlines() if not _ROUTINE.search(line))
    return "\n".join(lines) or log
