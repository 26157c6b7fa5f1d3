"""Starting a worker on this machine: its GPU, a fork of the right template, and the handshake."""

from __future__ import annotations

import os
import re
import sys
from contextlib import suppress
from pathlib import Path

from tfalloc_magic.errors import WorkerError
from tfalloc_magic.settings import Settings
from tfalloc_magic.shares.environment import MASK
from tfalloc_magic.shares.plan import Plan
from tfalloc_magic.shares.reservations import claim_for_worker
from tfalloc_magic.workers import exit_reasons
from tfalloc_magic.workers.channel import Message
from tfalloc_magic.workers.console import IMPORTING
from tfalloc_magic.workers.handle import WORKER_SETTINGS, LocalHandle
from tfalloc_magic.workers.interrupts import Interrupts
from tfalloc_magic.workers.launchers.templates import Cards, Recipe, environment_for, template_for
from tfalloc_magic.workers.request import Audience, failure


def launch_here(
    settings: Settings, audience: Audience, interrupts: Interrupts, front: str, spare: bool = True
) -> LocalHandle:
    recipe = Recipe.of(settings, front)
    with template_for(recipe, settings):
        pass  # It can import TensorFlow while we queue for the GPU.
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
                "settings": settings.pick(WORKER_SETTINGS).words(),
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
        if exit_reasons.refused(ended) or not tries_left:
            raise WorkerError(exit_reasons.explain_start(ended))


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
