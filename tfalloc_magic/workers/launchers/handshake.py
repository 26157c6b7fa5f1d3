"""Waits for a new worker to become ready."""

from tfalloc_magic.workers import protocol
from tfalloc_magic.workers.handle import Handle, Listener
from tfalloc_magic.workers.interrupts import Interrupts


def await_ready(
    handle: Handle, listener: Listener, interrupts: Interrupts
) -> protocol.Exited | None:
    """Returns None once the worker is ready. If it ends first, this closes it and returns why."""
    try:
        while True:
            interrupts.check()
            match event := handle.next_event(0.1):
                case None:
                    if what := handle.waiting_for():
                        listener.on_wait(what)
                case protocol.Waiting(what):
                    listener.on_wait(what)
                case protocol.Hello(pid):
                    handle.pid = pid
                case protocol.Ready(plan):
                    handle.plan = plan
                    return None
                case protocol.Exited():
                    handle.close()
                    return event
                case protocol.Failed(error):
                    raise error
                case _:
                    listener.on_event(event, handle)
    except BaseException:
        handle.close()
        raise
