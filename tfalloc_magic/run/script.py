"""The part of ``tfalloc run`` that runs inside the script's interpreter, before the script."""

from __future__ import annotations

import io
import json
import os
import sys
from types import TracebackType

from tfalloc_magic.gpus import registry
from tfalloc_magic.notices import say
from tfalloc_magic.settings import parse
from tfalloc_magic.shares.enforce import enforce
from tfalloc_magic.shares.limits import thread_failure_advice
from tfalloc_magic.shares.plan import Plan

ORDERS = "_TFALLOC_RUN"


def prepare() -> None:
    orders = json.loads(os.environ.pop(ORDERS))
    plan = Plan.from_json(orders["plan"])
    registry.inherit(orders["postings"])
    enforce(plan, parse(orders["settings"]), lasting=True)
    if orders["logged"] and isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)  # Or a kill would lose the last lines.
    report = sys.excepthook

    def advise(
        kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        report(kind, error, trace)
        if kind.__name__ == "ResourceExhaustedError":
            say(plan.out_of_memory_advice())
        elif not orders["logged"] and (advice := thread_failure_advice(str(error))):
            say(advice)

    sys.excepthook = advise
