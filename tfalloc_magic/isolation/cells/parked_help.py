"""Gives completion and help for parked values and for modules that only workers have imported.

The kernel must not import their classes, so it asks a worker that has no GPU, and keeps the answer.
"""

import functools
import html
import re
from collections.abc import Callable
from contextlib import redirect_stderr, suppress
from io import StringIO
from typing import Any

from IPython.core import page

from tfalloc_magic.isolation.ipython_compat import INSPECT, override
from tfalloc_magic.isolation.launch import Call, run_in_foreground
from tfalloc_magic.isolation.transfer.calls import pack_call
from tfalloc_magic.isolation.values.records import IMPORT, UNSET, StandIn, Summary
from tfalloc_magic.isolation.workers import introspection
from tfalloc_magic.isolation.workers.protocol import CellContext
from tfalloc_magic.settings import Settings, parse
from tfalloc_magic.shares.process import this_process
from tfalloc_magic.system.ipython_compat import add_matcher
from tfalloc_magic.system.private_names import optional

_ATTRIBUTE = re.compile(r"(?<![\w.)\]])([^\W\d][\w.]*)\.(\w*)$")


class ParkedHelp:
    """Serves one shell, until `close`."""

    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._undo = [
            add_matcher(shell, self._complete),
            override(shell, "object_inspect_mime", self._inspecting(shell.object_inspect_mime)),
        ]
        with optional("`?` has no help for parked values"):
            self._undo.append(override(shell, INSPECT.name, self._paging(INSPECT(shell))))

    def close(self) -> None:
        """Leaves the shell as it was."""
        for undo in self._undo:
            undo()

    def _locate(self, expression: str) -> tuple[str, Summary | None] | None:
        """Returns the dotted name that a worker can look up, if the expression needs a worker.

        For a parked value itself, the name is its class's, and the value's summary comes too.
        """
        root, dot, rest = expression.strip().partition(".")
        value = self._shell.user_ns.get(root)
        if not issubclass(type(value), StandIn) or value._record.value is not UNSET:
            return None
        content = value._record.content
        if content.flags & IMPORT:
            return content.label.kind + dot + rest, None
        summary = content.label.summary
        if summary is None or rest.partition(".")[0] in summary.values:
            return None
        return summary.base + dot + rest, None if rest else summary

    def _complete(self, line: str) -> tuple[str, list[str]]:
        typed = _ATTRIBUTE.search(line)
        if not typed or not (found := self._locate(typed[1])):
            return "", []
        (name, summary), begun = found, typed[2]
        members = {*_ask(name).members, *((*summary.names, "unpark") if summary else ())}
        offers = [member for member in sorted(members) if member.startswith(begun)]
        # IPython takes the whole dotted name for the word, and shortens what it shows.
        return typed[0], [f"{typed[1]}.{m}" for m in offers if begun or not m.startswith("_")]

    def _help(self, expression: str) -> dict[str, str] | None:
        found = self._locate(expression)
        text = found and _ask(found[0]).text
        # ipykernel expects both forms.
        return (
            {"text/plain": text, "text/html": f"<pre>{html.escape(text)}</pre>"} if text else None
        )

    def _inspecting(self, original: Callable[..., Any]) -> Callable[..., Any]:
        """Returns the shell's method behind Shift-Tab."""
        return lambda name, *args, **options: self._help(name) or original(name, *args, **options)

    def _paging(self, original: Callable[..., Any]) -> Callable[..., Any]:
        """Returns the shell's method behind `?`."""

        def inspect(method: str, name: str, *args: Any, **options: Any) -> Any:
            if method == "pinfo" and (bundle := self._help(name)):
                return page.page(bundle)
            return original(method, name, *args, **options)

        return inspect


def _ask(name: str) -> introspection.Description:
    """Returns a worker's description of a module's member, or an empty one if none can be had."""
    in_force = this_process.in_force().pick(("python", "path", "threads", "loglevel"))
    with suppress(Exception), redirect_stderr(StringIO()):
        return _describe(name, parse("gpu=none timeout=30s").over(in_force))
    return introspection.Description([], "")


@functools.lru_cache(maxsize=256)
def _describe(name: str, settings: Settings) -> introspection.Description:
    pack = functools.partial(pack_call, introspection.describe, (name,), {})
    call = Call(introspection.describe, pack, settings, CellContext())
    description: introspection.Description = run_in_foreground(call)
    return description
