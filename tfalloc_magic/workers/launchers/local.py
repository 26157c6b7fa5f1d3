"""Starts a worker on this machine: reserves its share, and forks the right template."""

import os
import sys

from tfalloc_magic.errors import WorkerError
from tfalloc_magic.frontend import Frontend
from tfalloc_magic.settings import Scope, Settings
from tfalloc_magic.shares.environment import MASK
from tfalloc_magic.shares.plan import Plan
from tfalloc_magic.shares.reservations import claim_for_worker
from tfalloc_magic.transfer.state.standard_settings import read_umask
from tfalloc_magic.workers import exit_reasons, protocol
from tfalloc_magic.workers.handle import Listener
from tfalloc_magic.workers.interrupts import Interrupts
from tfalloc_magic.workers.launchers.handshake import await_ready
from tfalloc_magic.workers.launchers.local_handle import LocalHandle
from tfalloc_magic.workers.launchers.templates import (
    TemplateKey,
    environment_for,
    lend,
    preload_next,
    template_for,
)
from tfalloc_magic.workers.message_parts import Devices

_TRIES = 3
_GAVE_UP = (1, 2)
"""The statuses with which a template ends by itself, as when a library is missing."""


def launch_here(
    settings: Settings, listener: Listener, interrupts: Interrupts, frontend: Frontend
) -> LocalHandle:
    """Returns a worker that is ready. Its share is reserved until it is closed."""
    key = TemplateKey.of(settings, frontend)
    with template_for(key, settings):
        pass  # It can import TensorFlow while we queue for the GPU.
    claim = claim_for_worker(
        settings, on_wait=listener.on_wait, cancelled=lambda: interrupts.requested
    )
    try:
        # A spare or a template may have ended while it waited, which costs only another try.
        for tries_left in reversed(range(_TRIES)):
            handle = _fork(key, settings, claim.plan)
            if not (ended := await_ready(handle, listener, interrupts)):
                break
            if ended.template_status in _GAVE_UP or not tries_left:
                raise WorkerError(exit_reasons.explain_start(ended))
    except BaseException:
        claim.release()
        raise
    handle.release_share = claim.release
    claim.assign(handle.pid)
    return handle


def _fork(key: TemplateKey, settings: Settings, plan: Plan) -> LocalHandle:
    """Takes a worker from the template, and sends it `Start`."""
    wanted = environment_for(settings)
    hardware = ",".join(sorted({grant.name for grant in plan.grants}))
    devices = Devices(wanted.get(MASK) if plan.mask is None else plan.mask, hardware)
    surroundings = _working_folder(), list(map(str, sys.argv)), read_umask(), key.sys_path()
    with template_for(key, settings) as template:
        handle = template.take(devices)
    handle.prepare_next = lambda: template.make_spare(devices if plan.on_gpu else None)
    handle.on_imported = lambda names: preload_next(names, settings, key.frontend)
    handle.lend_template = lend
    # A spare has set the mask by itself, so that is always sent.
    changed = {MASK, *(name for name, _ in wanted.items() ^ template.environment.items())}
    environment = {name: wanted.get(name) for name in changed}
    own = settings.pick([*Scope.WORKER.keys, "tail", "suspend"])
    handle.post(protocol.Start(environment, *surroundings, hardware, plan, own))
    return handle


def _working_folder() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:  # It has been deleted, but this name still leads there.
        return f"/proc/{os.getpid()}/cwd"
