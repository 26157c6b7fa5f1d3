"""The part of ``tfalloc run`` that runs inside the script's interpreter, before the script."""

import io
import json
import os
import sys
from typing import Any

from tfalloc_magic.frameworks import lifecycle
from tfalloc_magic.gpus import registry
from tfalloc_magic.notices import say
from tfalloc_magic.settings import Scope, Settings, parse
from tfalloc_magic.shares.limits import thread_failure_advice
from tfalloc_magic.shares.plan import Plan
from tfalloc_magic.shares.process import this_process

VARIABLE = "_TFALLOC_RUN"
"""The environment variable that tells the script's interpreter what to apply."""


def encode(plan: Plan, settings: Settings, reservation_fds: list[int], logged: bool) -> str:
    """Returns the value of `VARIABLE`. `logged` says that the output goes through a pipe to us."""
    words = settings.pick(Scope.PROCESS.keys).words()
    return json.dumps([plan.to_json(), words, reservation_fds, logged])


def prepare() -> None:
    """Applies the share, and adds advice to the errors that too small a share or limit causes."""
    plan_json, words, reservation_fds, logged = json.loads(os.environ.pop(VARIABLE))
    plan = Plan.from_json(plan_json)
    registry.inherit(reservation_fds)
    lifecycle.register()
    this_process.inherit_plan(plan, parse(words))
    if logged and isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)  # Or a kill would lose the last lines.
    report = sys.excepthook

    def advise(kind: type[BaseException], error: BaseException, trace: Any) -> None:
        report(kind, error, trace)
        if kind.__name__ == "ResourceExhaustedError":
            say(plan.out_of_memory_advice())
        elif not logged and (advice := thread_failure_advice(str(error))):
            say(advice)  # With a log, `watch` finds the failure there and gives the advice.

    sys.excepthook = advise
