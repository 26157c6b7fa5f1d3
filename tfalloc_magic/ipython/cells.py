"""Running one isolated cell.

inputs ──> worker ──> output, displays, questions ──> Relay ──> the notebook's own IPython
              └─────> values ──> the notebook's variables, all of them or none
"""

from __future__ import annotations

import json
import threading
from dataclasses import dataclass
from typing import Any

from IPython.core.error import UsageError

from tfalloc_magic.errors import WorkerError
from tfalloc_magic.ipython.relay import Relay
from tfalloc_magic.settings import Settings
from tfalloc_magic.shares.limits import nproc_warning
from tfalloc_magic.shares.process import is_news
from tfalloc_magic.workers import exit_reasons, shell_state
from tfalloc_magic.workers.channel import Message
from tfalloc_magic.workers.interrupts import Interrupts
from tfalloc_magic.workers.launchers.launch import launch
from tfalloc_magic.workers.manager import Keeper
from tfalloc_magic.workers.request import Attendance, Stopped
from tfalloc_magic.workers.session import Resident

DEFAULT_IDLE = 300.0


@dataclass(frozen=True)
class Cell:
    code: str
    settings: Settings
    heading: str = ""
    """The magic's own line, as a comment."""
    routed: bool = False
    """An ordinary cell under isolate=all. Its values stay in the worker until that is released."""

    @property
    def keep(self) -> bool:
        return self.routed or bool(self.settings.keep)


class CellError(Exception):
    """The cell's own error, as the worker formatted it."""

    traceback: list[str]

    def _render_traceback_(self) -> list[str]:
        return self.traceback


class Cells:
    def __init__(self, shell: Any) -> None:
        self.keeper = Keeper(shell)
        self.shell_state = shell_state.Leader(shell)
        self._shell = shell
        self._warned_of_nproc = False
        self._requests, self._last_routed = 0, -2
        # Frontends inspect variables with silent requests, which see only the second event.
        self._hooks = {"pre_run_cell": self._before_cell, "pre_execute": self._before_any_request}
        for event, hook in self._hooks.items():
            shell.events.register(event, hook)

    def _before_cell(self, *_: object) -> None:
        self.keeper.settle(tell=True)

    def _before_any_request(self) -> None:
        self._requests += 1
        if threading.current_thread() is threading.main_thread():
            self.keeper.settle(tell=False)

    def close(self) -> None:
        self.keeper.sync(final=True)
        for event, hook in self._hooks.items():
            self._shell.events.unregister(event, hook)

    def run(self, cell: Cell) -> None:
        with self.keeper.turn() as interrupts:
            self.keeper.settle(tell=True)
            relay = Relay(
                self._shell, cell.settings, interrupts, self.keeper.to_worker, not cell.routed
            )
            fate = None
            try:
                resident = self._worker_for(cell, relay, interrupts)
                fate = "released"
                self._run(cell, resident, relay, interrupts)
            except KeyboardInterrupt as interrupt:
                raise Stopped(str(interrupt) or "Interrupted before the cell started.") from None
            except OSError as error:
                if isinstance(error, WorkerError):
                    raise
                raise WorkerError(exit_reasons.explain_own(error)) from error
            finally:
                relay.close("kept" if fate and self.keeper.resident else fate)

    def _worker_for(self, cell: Cell, relay: Relay, interrupts: Interrupts) -> Resident:
        keeper, settings = self.keeper, cell.settings
        if kept := keeper.resident:
            leaves = not kept.suits(settings)
            if leaves or (kept.unreturned and settings.outputs is not None):
                attendance = Attendance(kept.handle, relay, interrupts)
                for text in keeper.bring_back(attendance, final=leaves):
                    relay.notice(text)
        if not keeper.resident:
            handle = launch(settings, relay, interrupts)
            keeper.resident = Resident(handle, settings, self._shell.user_ns)
            plan = handle.plan
            if plan.note and is_news(plan.note):
                relay.notice(plan.note if plan.on_gpu else plan.describe())
            if not self._warned_of_nproc and (warning := nproc_warning()):
                self._warned_of_nproc = True
                relay.notice(warning)
        keeper.resident.idle = DEFAULT_IDLE if settings.idle is None else settings.idle
        return keeper.resident

    def _run(self, cell: Cell, resident: Resident, relay: Relay, interrupts: Interrupts) -> None:
        attendance = Attendance(resident.handle, relay, interrupts, cell.settings.timeout)
        with self.keeper.guarding(attendance):
            relay.begin(resident.handle)
            request = self._request(cell, resident, relay, interrupts)
            outcome = attendance.request(request, "finished").data
            relay.measure(resident.handle)
        notices = [_too_late(name) for name in outcome["too_late"]]
        renew = bool({*outcome["too_late"]} - {"CUDA_VISIBLE_DEVICES", "TF_CPP_MIN_LOG_LEVEL"})
        final = not cell.keep or attendance.release_asked or (renew and cell.routed)
        if final or not cell.routed:
            notices += self.keeper.bring_back(attendance, final, cell.settings.outputs)
            if resident.link.last_value is not None and relay.showed_result:
                self._shell.displayhook.update_user_ns(resident.link.last_value)
                self._shell.displayhook.fill_exec_result(resident.link.last_value)
        elif relay.showed_result:
            self._shell.displayhook.update_user_ns(resident.link.result_left_behind())
        resident.cells += 1
        self.shell_state.adopt(outcome["shell"])
        relay.deliver(outcome["payloads"])
        for text in notices:
            relay.notice(text)
        for line in relay.postponed_magics:
            self._shell.run_line_magic("tfalloc", line)
        _raise_if_failed(outcome["error"], attendance, relay)

    def _request(
        self, cell: Cell, resident: Resident, relay: Relay, interrupts: Interrupts
    ) -> Message:
        shell = self._shell
        try:
            python = shell.transform_cell(cell.code)
        except Exception:  # The worker will report it, as IPython does.
            python = ""
        state = self.shell_state.describe(python, cell.keep)
        extra = [*(cell.settings.inputs or ()), *(magic[2] for magic in state["own_magics"])]
        everything = cell.routed and not resident.has_everything
        # If this is the only request since the last routed cell, the kernel has changed nothing.
        idle = cell.routed and self._requests == self._last_routed + 1
        self._last_routed = self._requests if cell.routed else -2
        if resident.cells:  # Half a send would spoil the books on a kept worker.
            parcel, notices = resident.link.send(python, extra, everything, idle)
        else:
            with interrupts.raising():
                parcel, notices = resident.link.send(python, extra, everything)
        resident.has_everything |= everything
        resident.unreturned.append(python)
        for text in notices:
            relay.notice(text)
        count = shell.displayhook.prompt_count
        resident.label("kept" if cell.keep else "worker", cell=count)
        return Message.carrying(
            "cell",
            parcel,
            code=cell.code,
            heading=cell.heading,
            count=count,
            parent=parent_of(shell),
            shell=state,
        )


def parent_of(shell: Any) -> dict[str, Any]:
    """The request being served. An Output widget in the worker captures by its id."""
    header = shell.get_parent().get("header") if hasattr(shell, "get_parent") else None
    return {"header": json.loads(json.dumps(header, default=str))} if header else {}


def _too_late(name: str) -> str:
    if name == "CUDA_VISIBLE_DEVICES":
        return "A worker's GPU is chosen with gpu=, not by setting CUDA_VISIBLE_DEVICES in it."
    return (
        f"TensorFlow was already imported when this cell set {name}. "
        "It takes effect in the next worker."
    )


def _raise_if_failed(error: dict[str, Any] | None, attendance: Attendance, relay: Relay) -> None:
    if attendance.timed_out:
        timeout = attendance.timeout_error("was interrupted. What it had done so far is kept")
        where = error["traceback"][:-1] if error and error["traceback"] else []
        lines = [*where, *timeout._render_traceback_()]
        timeout._render_traceback_ = lambda: lines  # type: ignore[method-assign]
        relay.log(lines)
        raise timeout
    if error is None:
        if attendance.interrupt_missed:
            raise Stopped("The cell had already finished, and its results are kept.")
        return
    if error["traceback"] is None:
        raise UsageError(error["evalue"])
    advice = exit_reasons.advice_for_error(error, attendance.handle.plan)
    failure = type(error["ename"], (CellError,), {})(
        "\n".join(filter(None, [error["evalue"], advice]))
    )
    failure.traceback = [*error["traceback"], *([f"\ntfalloc: {advice}"] if advice else [])]
    relay.log(failure.traceback)
    raise failure
