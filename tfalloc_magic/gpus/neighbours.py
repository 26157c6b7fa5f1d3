"""Puts the processes of other containers into a snapshot, from what their reservations say."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from tfalloc_magic.gpus.model import Card, Process
from tfalloc_magic.gpus.reservations import Reservation
from tfalloc_magic.gpus.room import Who
from tfalloc_magic.system import procfs

_NEXT_DOOR = dict.fromkeys(("command", "notebook", "started"), "it is in another container")


def process_of(entry: Reservation) -> Process:
    """Returns all that a reservation says about its process."""
    return Process(
        entry.pid,
        None,
        entry.user,
        share=entry.size if entry.state in ("granted", "waiting", "suspended") else None,
        unknown=_NEXT_DOOR,
        container=f"{entry.container:05x}" if entry.container else None,
    )


def add_to(card: Card, entries: Sequence[Reservation]) -> Card:
    """Returns the GPU with what these entries of other containers hold, reserve or will need.

    The driver may list such a process under another pid, or not at all. The queue is left alone.
    """
    here = [r for r in entries if r.uuid == card.uuid and r.state != "waiting"]
    idle = {r.process: r.ticket / 1e6 for r in here if r.state == "yielding"}
    # One entry speaks for each process: its reservation, if it has one.
    ranked = sorted(here, key=lambda r: (r.state == "granted", r.state == "suspended", r.size))
    speakers = {r.process: r for r in ranked}
    lent, lent_in_use = Counter[Who](), Counter[Who]()
    for r in speakers.values():
        if r.owner and r.state == "granted":
            lent[r.lender] += r.size
            lent_in_use[r.lender] += r.used
    queued = {process.key for process in card.waiting}
    listed, unattributed = list(card.processes), card.unattributed or 0
    holding, reserved, suspended = [], [], []
    for who, entry in sorted(speakers.items(), key=lambda item: -item[1].used):
        process = replace(process_of(entry), gives_way=who in idle, idle_since=idle.get(who))
        used = max(0, entry.used - lent_in_use[who])
        if twin := _twin(listed, entry.pid, used, unattributed):
            listed.remove(twin)
            is_seen = twin.started is not None  # From the host, which then knows more.
            seen = replace(twin, user=entry.user, share=process.share, gives_way=who in idle)
            holding.append(seen if is_seen else replace(process, memory=twin.memory))
        elif memory := min(used, unattributed):
            unattributed -= memory
            holding.append(replace(process, memory=memory))
        elif entry.state == "granted" and entry.size > lent[who]:
            reserved.append(replace(process, share=entry.size - lent[who]))
        elif entry.state == "suspended" and process.key not in queued:
            suspended.append(replace(process, suspended=True))
    return replace(
        card,
        processes=tuple(sorted([*listed, *holding], key=lambda process: -(process.memory or 0))),
        reserved=(*card.reserved, *reserved),
        suspended=(*card.suspended, *suspended),
    )


def _twin(listed: list[Process], pid: int, used: int, unattributed: int) -> Process | None:
    """Returns the listed process that is most likely the one with this pid and use next door."""
    alike = [
        process
        for process in listed
        if used
        and (procfs.inner_pid(process.pid) == pid if process.started else used > unattributed)
    ]
    return min(alike, key=lambda process: abs((process.memory or 0) - used), default=None)
