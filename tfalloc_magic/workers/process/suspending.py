"""Lets a kept worker suspend itself, as its owner's settings say."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tfalloc_magic.suspension.policy import policy
from tfalloc_magic.suspension.suspender import State
from tfalloc_magic.workers import protocol

_USERS_REQUESTS = (protocol.RunCell, protocol.Collect, protocol.Inspect, protocol.CommEvent)


def answer(request: protocol.SetSuspend, send: Callable[[protocol.Message], None]) -> object:
    """Carries out the request. Returns the line to show, or whether the setting can work."""
    suspender = policy.suspender
    suspender.owner, suspender.wait = request.owner, request.settings.wait
    suspender.on_suspend = lambda: send(protocol.Suspended())
    if request.action == "suspend":
        return policy.suspend()
    if request.action == "resume":
        return policy.resume()
    policy.follow(request.settings.suspend)
    works = policy.can_work()
    policy.end_activity()
    return works


@contextmanager
def serving(request: protocol.Message) -> Iterator[None]:
    """Counts the block as work if the request is the user's, and resumes if it needs the GPU."""
    suspender = policy.suspender
    if isinstance(request, protocol.Exit):
        policy.follow("off")
        suspender.stop_resuming()
    if not isinstance(request, _USERS_REQUESTS):
        yield
        return
    suspender.in_cell = isinstance(request, protocol.RunCell | protocol.Collect)
    if isinstance(request, protocol.RunCell):
        policy.follow("off")  # Its values are yet to be fetched. `SetSuspend` comes after that.
    policy.begin_request()
    try:
        # A refusal in the middle of a transfer would cost the value that was being read.
        if isinstance(request, protocol.Collect) and suspender.state is not State.LOST:
            suspender.resume(suspender.patience())
        yield
    finally:
        policy.end_request()
        policy.restart_idle_time()
