"""Starting a worker on this machine: its card, a fork of the right template, and the handshake."""

from __future__ import annotations

import os
import re
import sys
from contextlib import suppress
from pathlib import Path

from ..allocation.claims import claim_for_worker
from ..allocation.environment import MASK
from ..allocation.plan import Plan
from ..errors import WorkerError
from ..settings import Settings
from . import deaths
from .attend import Audience, failure
from .channel import Message
from .display.console import IMPORTING
from .handle import MAKE_UP, LocalHandle
from .interrupts import Interrupts
from .templates import Cards, Recipe, environment_for, template_for


def launch_here(
    settings: Settings, audience: Audience, interrupts: Interrupts, front: str, spare: bool = True
) -> LocalHandle:
    recipe = Recipe.of(settings, front)
    with template_for(recipe, settings):
        pass  # It can import TensorFlow while we queue for the card.
    claim = claim_for_worker(
        settings, on_wait=audience.waiting, cancelled=lambda: bool(interrupts.count)
    )
    try:
        handle = _start_one(recipe, settings, claim.plan, audience, interrupts, spare)
    except BaseException:
        claim.release()
        raise
    handle.on_close = claim.release
    claim.assign(handle.pid)
    return handle


def _start_one(
    recipe: Recipe,
    settings: Settings,
    plan: Plan,
    audience: Audience,
    interrupts: Interrupts,
    spare: bool,
) -> LocalHandle:
    """A spare or a template may have ended while it waited, which costs only another try."""
    hardware, wanted = _hardware(plan), environment_for(settings)
    cards = Cards(wanted.get(MASK) if plan.mask is None else plan.mask, hardware)
    tries_left = 3
    while True:
        tries_left -= 1
        with template_for(recipe, settings) as template:
            was_used = template.used
            handle = template.take(cards)
        try:
            changed = [name for name, _ in wanted.items() ^ template.environment.items()]
            start = {
                "environment": {name: wanted.get(name) for name in [*changed, MASK]},
                "cwd": _working_folder(),
                "argv": [str(word) for word in sys.argv],
                "umask": _umask(),
                "sys_path": recipe.sys_path(),
                "plan": plan.to_json(),
                "cache": hardware,
                "batch_floods": settings.tail is not None,
                "settings": settings.pick(MAKE_UP).words(),
            }
            handle.plan = plan
            handle.post(Message("start", start))
            ended = _await_ready(handle, audience, interrupts, first=not was_used)
        except BaseException:
            handle.close()
            raise
        if ended is None:
            if spare:
                template.make_spare(cards if plan.on_gpu else None)
            return handle
        handle.close()
        if deaths.refused(ended) or not tries_left:
            raise WorkerError(deaths.explain_start(ended))


def _await_ready(
    handle: LocalHandle, audience: Audience, interrupts: Interrupts, first: bool
) -> Message | None:
    """Returns the `exit` event if the worker ended instead."""
    while True:
        interrupts.check()
        event = handle.next_event(0.1)
        if event is None:
            if first and not handle.pid:
                audience.waiting(IMPORTING)
        elif event.kind == "hello":
            handle.pid, handle.python = event.data["pid"], tuple(event.data["python"])
        elif event.kind == "ready":
            return None
        elif event.kind == "exit":
            return event
        elif event.kind == "failed":
            raise failure(event)
        else:
            audience.hear(event, handle)


def _hardware(plan: Plan) -> str:
    return ",".join(sorted({grant.name for grant in plan.grants}))


def _working_folder() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:  # It has been deleted, but this name still leads there.
        return f"/proc/{os.getpid()}/cwd"


def _umask() -> int:
    """`os.umask` reads only by writing, which would race with other threads."""
    with suppress(OSError):
        if found := re.search(rb"Umask:\s*(\d+)", Path("/proc/self/status").read_bytes()):
            return int(found[1], 8)
    os.umask(mask := os.umask(0o077))
    return mask
