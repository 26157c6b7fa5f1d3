"""Applies a share inside a script of ``tfalloc run``, or a program that ``cap=all`` binds."""

import io
import json
import os
import sys
from contextlib import suppress
from dataclasses import replace
from typing import Any

from tfalloc_magic.gpus import reservations
from tfalloc_magic.settings import Scope, Settings, parse
from tfalloc_magic.shares import environment, memory
from tfalloc_magic.shares.limits import thread_failure_advice
from tfalloc_magic.shares.plan import Plan
from tfalloc_magic.shares.process import Layer, this_process
from tfalloc_magic.system.notices import say

VARIABLE = "_TFALLOC_RUN"
"""The environment variable that tells the script's interpreter what to apply."""


def encode(plan: Plan, settings: Settings, bequests: list[Any], logged: bool) -> str:
    """Returns the value of `VARIABLE`. `logged` says that the output goes through a pipe to us."""
    words = settings.pick(Scope.PROCESS.keys).words()
    return json.dumps([plan.to_json(), words, bequests, logged])


def prepare() -> None:
    """Applies the share of ``tfalloc run``."""
    plan_json, words, bequests, logged = json.loads(os.environ.pop(VARIABLE))
    plan = Plan.from_json(plan_json)
    reservations.inherit(bequests)
    memory.register()
    this_process.apply(Layer("parent", parse(words), plan))
    if logged and isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)  # Or a kill would lose the last lines.
    _add_advice(logged)


def join_parent() -> None:
    """Applies the share of the process that started this program, unless it has taken its own."""
    parent = environment.inherited()
    if parent is None or this_process.binds_frameworks():
        return
    path = list(sys.path)
    sys.path += parent.libraries
    try:
        with suppress(ImportError):
            import tfalloc_magic.gpus.sampler  # noqa: F401
    finally:
        sys.path[:] = path
    memory.register()
    settings, plan = parse(parent.settings), Plan.from_json(parent.plan) if parent.plan else None
    if plan and plan.mask != os.environ.get(environment.MASK):  # The program was given other GPUs.
        settings, plan = replace(settings, gpu=None), None
    this_process.programs.holders_use = parent.holders_use
    is_reserved = parent.is_reserved and plan is not None
    this_process.apply(Layer("parent", settings, plan, parent.holder, is_reserved))
    this_process.programs.join()
    _add_advice(logged=False)


def _add_advice(logged: bool) -> None:
    """Adds advice to the errors that too small a share or limit causes."""
    report = sys.excepthook

    def advise(kind: type[BaseException], error: BaseException, trace: Any) -> None:
        report(kind, error, trace)
        plan = this_process.plan or Plan()
        if advice := plan.advice_for(f"{kind.__name__}: {error}"):
            say(advice)
        elif not logged and (advice := thread_failure_advice(str(error))):
            say(advice)  # With a log, `watch` finds the failure there and gives the advice.

    sys.excepthook = advise
