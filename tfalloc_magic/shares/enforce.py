"""Applies a plan to a fresh worker."""

from __future__ import annotations

import os
import sys

from tfalloc_magic.settings import Settings
from tfalloc_magic.shares import environment, limits, process
from tfalloc_magic.shares.guard import guard, install
from tfalloc_magic.shares.import_hook import await_tensorflow
from tfalloc_magic.shares.plan import Plan
from tfalloc_magic.shares.quiet import set_loggers


def enforce(plan: Plan, settings: Settings, *, lasting: bool = False) -> None:
    """TensorFlow's context must not have started. Devices may be listed, under the plan's mask.

    `lasting` is for a script, as opposed to a worker that ends with its cell.
    """
    process.inherit(settings, lasting=lasting)
    if plan.mask is not None:  # These are now the GPUs that the process was given.
        os.environ[environment.MASK] = plan.mask
    environment.set_mask(plan.mask, pinned=True)
    guard.plan, guard.threads = plan, settings.threads
    guard.loglevel, guard.loglevel_asked = environment.log_level(settings), bool(settings.loglevel)
    if settings.nproc:
        limits.set_nproc(settings.nproc)
    if settings.threads:
        environment.set_variables(environment.import_environment(settings))
        limits.limit_loaded_pools(settings.threads)
    if "tensorflow" in sys.modules:
        install()
        set_loggers(guard.loglevel, guard.loglevel_asked)
    else:
        await_tensorflow()
