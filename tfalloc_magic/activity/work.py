"""Puts together the threads, tasks and processes that are at work."""

from contextlib import suppress

from tfalloc_magic.activity import cpu, processes, tasks, threads
from tfalloc_magic.activity.finding import Finding


def unfinished_work() -> list[str]:
    """Names each thread, task and child process that is at work or waiting to do more.

    Any thread may call it, and does not count itself. It never raises.
    """
    findings: list[Finding] = []
    for kind in (threads, tasks, processes):
        with suppress(Exception):  # They change as we look, and hold objects of any class.
            findings.extend(kind.find())
    busy = cpu.busy([finding.if_busy for finding in findings if finding.if_busy])
    phrases = [phrase for phrase, if_busy in findings if not if_busy or if_busy in busy]
    return list(dict.fromkeys("".join(filter(str.isprintable, text)) for text in phrases))


def any_side_work() -> bool:
    """Tells, without waiting, whether a thread or task is at work. In doubt, one is."""
    with suppress(Exception):
        return any(not finding.if_busy for kind in (threads, tasks) for finding in kind.find())
    return True
