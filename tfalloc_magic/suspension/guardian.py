"""Runs beside a process that suspends: makes the driver's calls, and resumes it when it is stuck.

    the process ── this script ── the guardian, which the script forks again if it is killed

The guardian takes one step at a time. It chooses that from the driver's state and its `Notes`, and
never from what it did last, so another guardian can take over between any two instructions.

    state         when                              step         if the driver refuses the step
    ────────────  ────────────────────────────────  ───────────  ──────────────────────────────
    RUNNING       there is an order to suspend      Lock         report "running", with the reason
                  another process is restoring *    Lock         stop holding still for others
                  there is any other news           report "running"
    LOCKED        there is an order to suspend      Checkpoint   note the reason, and so Unlock
                  another process is restoring *    wait
                  otherwise                         Unlock       try again; in the end, as FAILED
    CHECKPOINTED  that is news                      report "suspended"
                  there is an order to restore      Restore      try again; then report "suspended"
                  a thread is stuck                 queue, and Restore
    FAILED        always                            report "lost", and abandon each stuck call

    * Only for a process with no share, which might otherwise take the memory that the other needs.

A step that the driver refuses may still change the state. The row of the new state then applies.
"""

import os
import socket
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any, NoReturn

import psutil

from tfalloc_magic.errors import ShareError
from tfalloc_magic.gpus import checkpoint, sampler
from tfalloc_magic.gpus.checkpoint import Checkpointer, DriverError, State, Step
from tfalloc_magic.gpus.registry import Note, Signs
from tfalloc_magic.settings.readers import YEAR
from tfalloc_magic.shares.claims import Claim
from tfalloc_magic.suspension import trial, turns
from tfalloc_magic.suspension.guardian_link import Connection, Notes, Report
from tfalloc_magic.suspension.threads import Threads
from tfalloc_magic.system.notices import say

_RETRIES = (0.1, 0.2, 0.4, 0.8, 0)
"""The seconds after each try of a step that the process cannot do without."""
_STILLNESS_PATIENCE = 3.0
"""Seconds that a restore allows the processes with no share to hold still."""
_LONGEST_STILLNESS = 20.0
"""Seconds for which a process holds still. Anyone can post anything, and a restore can hang."""


def main(pid: int, socket: int, file: int) -> NoReturn:
    """Keeps a guardian running for process `pid` until that ends."""
    while os.getppid() == pid:
        if not (child := os.fork()):
            with suppress(EOFError, psutil.NoSuchProcess):
                Guardian(pid, Connection(socket), file).serve()
            os._exit(0)
        if (status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) >= 0:
            # An error may recur, but a process that is not running cannot do without a guardian.
            if not status or Notes.read(file).state is State.RUNNING:
                break
            time.sleep(1)
    os._exit(0)


class Guardian:
    """Serves one process until its socket closes, which raises EOFError."""

    def __init__(self, pid: int, connection: Connection, file: int) -> None:
        self._pid, self._connection, self._file = pid, connection, file
        self._notes = Notes.read(file)
        self._driver, self._threads = Checkpointer(pid), Threads(pid)
        self._claim: Claim | None = None
        self._unbounded = Signs()
        self._still_until: float | None = None
        """When to stop holding still for the restores that are under way."""
        self._can_hold_still = True

    def serve(self) -> NoReturn:
        """Takes steps. Each returns the seconds until the next, or None to wait for an order."""
        steps = {
            State.RUNNING: self._when_running,
            State.LOCKED: self._when_locked,
            State.CHECKPOINTED: self._when_checkpointed,
            State.FAILED: self._when_failed,
        }
        self._connection.send(self._notes.report)  # The last guardian may have only noted it.
        self._see_state(self._notes.state)
        while True:
            self._receive()
            self._connection.wait(steps[self._notes.state]())

    # The rows of the table

    def _when_running(self) -> float | None:
        notes = self._notes
        if self._is_ordered_to("suspend") and not notes.draft.reason:
            self._begin_suspension()
            return 0
        if notes.report.status != "running" or notes.report.number < notes.order.number:
            self._report("running", reservations=self._claim.reservations() if self._claim else [])
            self._threads.wake(notes.order.native)
            return 0
        if self._must_hold_still():
            self._take("Lock")
            self._can_hold_still = notes.state is not State.RUNNING
            return 0
        return 0.1 if self._unbounded.are_up else None

    def _when_locked(self) -> float | None:
        notes = self._notes
        if self._is_ordered_to("suspend") and notes.cleared == notes.order.number:
            self._unbounded.withdraw()
            self._checkpoint()
        elif self._must_hold_still():
            self._unbounded.withdraw()
            return 0.02
        elif error := self._insist("Unlock"):
            self._note_refusal(error)
            notes.state = State.FAILED
        return 0

    def _when_checkpointed(self) -> float | None:
        notes = self._notes
        if self._is_ordered_to("restore"):
            self._restore()
        elif notes.report.status != "suspended":
            self._report("suspended")
        elif self._threads.any_is_stuck(notes.order.native):
            self._restore_for_stuck_thread()
        else:
            return self._threads.pause(notes.order.is_busy)
        return 0

    def _when_failed(self) -> float | None:
        notes = self._notes
        if notes.report.status != "lost":
            self._release()
            self._unbounded.withdraw()
            self._report("lost", reason=notes.draft.reason or "the driver has given up on it.")
        self._threads.abandon_stuck(notes.order.native)
        return self._threads.pause(notes.order.is_busy)

    # Their longer steps

    def _begin_suspension(self) -> None:
        if not self._threads.are_visible():
            reason = "this system hides where its threads wait, so nothing could resume it."
            return self._report("running", reason=reason, is_lasting=True)
        if refusal := trial.why_not(self._notes.order.gpus):
            return self._report("running", reason=refusal.reason, is_lasting=refusal.is_lasting)
        self._notes.cleared = self._notes.order.number
        self._threads.remember()
        if (error := self._take("Lock")) and self._notes.state is not State.LOCKED:
            # A Lock that has timed out has only found the GPU at work.
            self._note_refusal(error, is_lasting=error.code == checkpoint.NOT_SUPPORTED)
        return None

    def _checkpoint(self) -> None:
        notes, process = self._notes, psutil.Process(self._pid)
        sizes = notes.draft.sizes = turns.held_by(self._pid, notes.order.gpus)
        notes.write(self._file)
        resident, before = process.memory_info().rss, {c.uuid: c for c in sampler.cards().cards}
        if (error := self._take("Checkpoint")) and notes.state is not State.CHECKPOINTED:
            return self._note_refusal(error, is_lasting=True)
        # Where the driver does not say whose memory it is, the size so far is all that was in use.
        grown = process.memory_info().rss - resident
        for card in sampler.cards().cards:
            if card.uuid in sizes and not turns.listed(self._pid, before[card.uuid]):
                size = sizes[card.uuid]
                sizes[card.uuid] = min(size, max(0, grown, size - (card.used or 0)))
        return None

    def _restore_for_stuck_thread(self) -> None:
        order, sizes = self._notes.order, self._notes.report.sizes

        def is_needless() -> bool:
            self._receive()
            return self._is_ordered_to("restore") or not self._threads.any_is_stuck(order.native)

        def on_wait(text: str) -> None:
            say(f"{text}\nCompiled code is waiting for the GPU, so an interrupt must wait too.")

        try:
            with Signs() as signs:
                signs.replace([Note(self._pid, "stuck", time.time())])
                request = turns.room(self._pid, order.owner, order.shares, sizes, YEAR)
                self._claim = request.wait(on_wait, is_needless)
        except KeyboardInterrupt:  # That is how a request is cancelled.
            return
        except ShareError:  # The GPUs cannot be read just now.
            time.sleep(1)
            return
        self._restore()
        if self._notes.state is State.CHECKPOINTED:
            self._release()
            time.sleep(1)

    def _restore(self) -> None:
        """Restores into room that is reserved. One that finds too little fails for good."""
        notes, sizes = self._notes, self._notes.report.sizes
        self._see_state(notes.state)  # Somebody may have restored the process by hand.
        if notes.state is not State.CHECKPOINTED:
            return
        with Signs() as signs:
            signs.show("restoring", dict.fromkeys(sizes, 0))
            deadline = time.monotonic() + _STILLNESS_PATIENCE
            while turns.posted(sizes, "unbounded") and time.monotonic() < deadline:
                time.sleep(0.01)
            self._send(replace(notes.report, status="restoring"))
            first_error = None
            for pause in _RETRIES:
                if not _stays_free(sizes):
                    error = None
                    break
                began, error = time.monotonic(), self._take("Restore")
                first_error, notes.draft.seconds = first_error or error, time.monotonic() - began
                if not (error and first_error and notes.state is State.CHECKPOINTED):
                    break
                # Once it has run out of memory, the driver refuses for good, whatever the state.
                if first_error.code == checkpoint.OUT_OF_MEMORY != error.code:
                    notes.state = State.FAILED
                    break
                time.sleep(pause)
        if first_error and error and notes.state is not State.LOCKED:
            self._note_refusal(first_error, is_lasting=True)
        if notes.state is State.CHECKPOINTED:
            self._report("suspended", reason=notes.draft.reason or "its room is being taken.")

    def _must_hold_still(self) -> bool:
        """Says that this process may take memory, and then looks whether another is restoring.

        The other does the same in reverse, so at least one of the two sees the other.
        """
        gpus = self._notes.order.unbounded if self._can_hold_still else []
        is_still = self._notes.state is State.LOCKED and not self._unbounded.are_up
        if not (is_still and turns.posted(gpus, "restoring")):
            self._unbounded.show("unbounded", dict.fromkeys(gpus, 0))
            if not turns.posted(gpus, "restoring"):
                self._still_until = None
                return False
        self._still_until = self._still_until or time.monotonic() + _LONGEST_STILLNESS
        return time.monotonic() < self._still_until

    # The driver

    def _take(self, step: Step) -> DriverError | None:
        """Takes a step, and notes the state that follows. Returns the driver's refusal, if any."""
        try:
            self._driver.do(step)
        except DriverError as error:
            # A guardian that was killed may have taken the step already.
            is_taken = error.code == checkpoint.ILLEGAL_STATE
            self._see_state(checkpoint.AFTER[step] if is_taken else self._notes.state)
            return error
        self._see_state(checkpoint.AFTER[step])
        return None

    def _insist(self, step: Step) -> DriverError | None:
        """Tries a step until the state has changed. Returns the last refusal if it never does."""
        before = self._notes.state
        for pause in _RETRIES:
            error = self._take(step)
            if self._notes.state is not before:
                return None
            time.sleep(pause)
        return error

    def _see_state(self, presumed: State) -> None:
        with suppress(DriverError):
            presumed = self._driver.state()
        self._notes.state = State.FAILED if self._notes.report.status == "lost" else presumed
        self._notes.write(self._file)

    # The process

    def _receive(self) -> None:
        """Takes the latest order. One leaves the socket only when it is in the notes."""
        while order := self._connection.receive(socket.MSG_PEEK):
            self._notes.order = order
            self._notes.write(self._file)
            self._connection.receive()
            if order.goal == "run" or self._is_ordered_to("suspend"):
                self._release()  # The process has posted its own reservations.

    def _is_ordered_to(self, goal: str) -> bool:
        order = self._notes.order
        return order.goal == goal and self._notes.report.number < order.number

    def _note_refusal(self, error: DriverError, is_lasting: bool = False) -> None:
        self._notes.draft.reason, self._notes.draft.is_lasting = f"{error}.", is_lasting
        self._notes.cleared = 0
        self._notes.write(self._file)

    def _report(self, status: Any, **details: Any) -> None:
        """Sends the draft as a report, which closes the order."""
        draft, self._notes.draft = self._notes.draft, Report(sizes=self._notes.draft.sizes)
        self._send(replace(draft, number=self._notes.order.number, status=status, **details))

    def _send(self, report: Report) -> None:
        self._notes.report = report
        self._notes.write(self._file)
        self._connection.send(report)

    def _release(self) -> None:
        if self._claim:
            self._claim.release()
        self._claim = None


def _stays_free(sizes: dict[str, int]) -> bool:
    """Takes the last look before a restore. While the free memory is falling, it looks on."""

    def spare() -> Iterable[int]:
        free = {card.uuid: card.free or 0 for card in sampler.cards().cards}
        return [free.get(uuid, 0) - size for uuid, size in sizes.items()]

    now = spare()
    for pause in (0.02, 0.3, 0.3, 0.3):
        time.sleep(pause)
        before, now = now, spare()
        # A fall is harmless if ten more like it would still leave room.
        if all(new >= 10 * max(0, old - new) for old, new in zip(before, now, strict=True)):
            return True
    return False
