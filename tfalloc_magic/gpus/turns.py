"""Decides whose turn it is, and which idle holders give way. Pure.

Every process applies these rules to the same table, and so they agree with no referee.

**The order.** First comes the user who holds least, counting what that user's older requests will
take. Among equals, the one who has gone longest without a turn, and then the oldest request. A
request that others have passed `_OVERDUE` times goes ahead of all those, so nobody starves. One
that would take its user over the quota comes last, and waits while any other user's request does.

**Passing.** A request may pass one that does not fit yet, if that cannot delay the one passed:
whichever holders would have made room for that one by ending still do. So a large request is not
passed for ever, and memory that it has no use for does not lie idle.

**Requests that cannot be served yet** hold up nobody. Those are a request for more than the
programs that reserve nothing leave, and one that needs the memory of a process which is itself in
the queue, as a kernel is while it waits for its worker.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tfalloc_magic.gpus.model import Card
from tfalloc_magic.gpus.reservations import SETTLING, Reservation
from tfalloc_magic.gpus.room import (
    Asker,
    Room,
    Who,
    describe,
    divide,
    reserved_on,
    room_on,
    size_on,
)
from tfalloc_magic.system.units import MIB, format_size

_OVERDUE = 8
_MOST_PASSES = 63
"""The most that an entry can carry."""
_LINGERING = SETTLING
"""Seconds for which memory may seem to be nobody's, as when a process ends."""


@dataclass(frozen=True, eq=False)
class Request:
    """One request in the queue, which has an entry on each GPU that could serve it."""

    entry: Reservation
    """The largest of its entries."""
    needs: Mapping[str, int] = field(default_factory=dict)
    """The new room that it needs, by UUID."""
    quota_left: float = math.inf
    """What its user may still take while others wait."""
    kept: Collection[Who] = ()
    """Workers that its kernel keeps, which will not end while the kernel waits."""


def held_by_user(reservations: Sequence[Reservation]) -> Counter[str]:
    """Returns what each user's shares add up to, on all GPUs."""
    groups: dict[tuple[str, str], list[Reservation]] = defaultdict(list)
    for r in reservations:
        if r.state == "granted":
            groups[r.user, r.uuid].append(r)
    held: Counter[str] = Counter()
    for (user, _), entries in groups.items():
        held[user] += divide(entries, lambda r: r.size).total()
    return held


class Queue:
    """The waiting requests, and the GPUs as they would find them. `own` is one more request."""

    def __init__(
        self, cards: Sequence[Card], reservations: Sequence[Reservation], own: Request | None = None
    ) -> None:
        self._reservations = reservations
        self.requests = _in_order(reservations, own)
        cards = [card for card in cards if card.total is not None and card.free is not None]
        self.rooms = {card.uuid: size_on(card, reservations, Asker()) for card in cards}
        """The memory that is neither used nor reserved, by UUID."""
        self.holdings = {card.uuid: _holdings(card, reservations) for card in cards}
        """By how much each GPU's room would grow if each process ended."""
        self._offers = {card.uuid: _offers(card, reservations) for card in cards}
        self._pinned = {who for r in self.requests for who in (r.entry.process, r.entry.lender)}
        self._pinned.update(own.kept if own else ())
        self._gains = {uuid: self._possible_gains(uuid) for uuid in self.rooms}

    def _possible_gains(self, uuid: str) -> int:
        """Returns a set of bits: bit n is set if some holders would free n MiB by ending."""
        gains = 1
        for who, size in self.holdings[uuid].items():
            if who not in self._pinned:
                gains |= gains << min(size // MIB, 1 << 20)
        return gains

    def _spare(self, uuid: str, room: int, need: int) -> int | None:
        """Returns what others can take without delaying a need; None if no holders can meet it."""
        short = max(0, -((room - need) // MIB))
        if not (enough := self._gains[uuid] >> short):
            return None
        least = short + (enough & -enough).bit_length() - 1
        return room + least * MIB - need

    def is_hopeless(self, request: Request) -> bool:
        """Returns whether a request would not fit even if every other holder ended."""
        entry, possible = request.entry, 0
        for uuid, need in request.needs.items():
            holdings = self.holdings.get(uuid, Counter())
            others = holdings.total() - sum(holdings[who] for who in {entry.process, entry.lender})
            possible += need <= self.rooms.get(uuid, need) + others
        return possible < entry.gpus

    def _within_reach(self, request: Request) -> dict[str, int]:
        """Returns the needs that a request can hold others up for."""
        needs = {}
        for uuid, need in request.needs.items():
            holdings = self.holdings.get(uuid, Counter())
            most = self.rooms.get(uuid, need) + holdings.total()
            # A need above `most` stays, since a holder's memory is freed after its entry has gone.
            if not most - sum(holdings[who] for who in self._pinned) < need <= most:
                needs[uuid] = need
        return {} if request.entry.is_hopeless or len(needs) < request.entry.gpus else needs

    def allowance(
        self, request: Request, leaving: Collection[Who] = ()
    ) -> tuple[dict[str, int], dict[str, list[Request]]]:
        """Returns the new room that a request may take now on each GPU, and for whom the rest is.

        The processes in `leaving` are taken to have given way.
        """
        rooms = {
            uuid: room + sum(self._offers[uuid][who] for who in leaving)
            for uuid, room in self.rooms.items()
        }
        limits, owed = dict(rooms), Counter[str]()
        ahead: dict[str, list[Request]] = defaultdict(list)
        position = self.requests.index(request)
        for other in self.requests[:position]:
            needs = self._within_reach(other)
            fitting = [uuid for uuid, need in needs.items() if need <= limits.get(uuid, need)]
            if len(fitting) >= other.entry.gpus:  # The other is about to take its turn.
                for uuid in sorted(fitting, key=lambda u: -limits.get(u, 0))[: other.entry.gpus]:
                    if uuid in rooms:
                        rooms[uuid] -= needs[uuid]
                        limits[uuid] -= needs[uuid]
                        ahead[uuid].append(other)
                continue
            for uuid in needs.keys() & rooms.keys():
                owed[uuid] += needs[uuid]
                alone = self._spare(uuid, rooms[uuid], needs[uuid]) or 0
                with_others = self._spare(uuid, rooms[uuid], owed[uuid])
                spare = alone if with_others is None else min(alone, with_others)
                limits[uuid] = min(limits[uuid], spare)
                ahead[uuid].append(other)
        for other in self.requests if request.quota_left < math.inf else ():
            if other.entry.user != request.entry.user and not other.entry.is_over_quota:
                for uuid in self._within_reach(other).keys() & rooms.keys():
                    limits[uuid] = min(limits[uuid], int(max(0, request.quota_left)))
        return limits, ahead

    def _is_served(self, request: Request, leaving: Collection[Who]) -> bool:
        limits, _ = self.allowance(request, leaving)
        fitting = sum(need <= limits.get(uuid, need) for uuid, need in request.needs.items())
        return fitting >= request.entry.gpus

    def giving_way(self) -> Iterator[tuple[Request, list[Who]]]:
        """Yields each request that idle holders can make room for, with those that must.

        Those that have been idle for longest are asked first, and no more of them than it takes.
        """
        offers = [r for r in self._reservations if r.state == "yielding"]
        idle = list(dict.fromkeys(r.process for r in sorted(offers, key=lambda r: r.ticket)))
        gone: list[Who] = []
        for request in self.requests if idle else ():
            leaving = [who for who in idle if who not in (request.entry.process, *gone)]
            if self._is_served(request, gone + leaving):
                for who in reversed(list(leaving)):
                    if self._is_served(request, [w for w in gone + leaving if w != who]):
                        leaving.remove(who)
                gone += leaving
                yield request, leaving

    def in_the_way(self, request: Request, uuid: str) -> list[Who]:
        """Returns the largest holders that a request needs gone, or else the waiters ahead."""
        short, found = request.needs[uuid] - self.rooms.get(uuid, 0), []
        for who, size in self.holdings.get(uuid, Counter()).most_common():
            if short > 0 and size and who not in (request.entry.process, request.entry.lender):
                found.append(who)
                short -= size
        ahead = self.requests[: self.requests.index(request)]
        return found or [other.entry.process for other in ahead if uuid in other.needs]


def _in_order(reservations: Sequence[Reservation], own: Request | None) -> list[Request]:
    groups: dict[tuple[Who, int], list[Reservation]] = defaultdict(list)
    for r in reservations:
        if r.state == "waiting":
            groups[r.process, r.ticket].append(r)
    requests = [
        Request(
            max(entries, key=lambda r: r.size),
            {r.uuid: r.size - r.used for r in entries},
            0 if entries[0].is_over_quota else math.inf,
        )
        for entries in groups.values()
    ]
    held, ranked = held_by_user(reservations), []
    for request in sorted([*requests, *filter(None, [own])], key=lambda r: r.entry.ticket):
        entry = request.entry
        overdue = entry.passed if entry.passed > _OVERDUE else 0
        rank = entry.is_over_quota, -overdue, held[entry.user], -entry.passed, entry.ticket
        ranked.append((rank, request))
        held[entry.user] += 0 if entry.is_hopeless else entry.size * entry.gpus
    return [request for _, request in sorted(ranked, key=lambda pair: pair[0])]


def _holdings(card: Card, reservations: Sequence[Reservation]) -> Counter[Who]:
    """Returns what each process would free by ending, or by giving way if it reserves nothing."""
    holdings = divide(reserved_on(card, reservations), lambda r: max(r.size, r.used))
    for who, size in _offers(card, reservations).items():
        holdings[who] = holdings.get(who, size)
    return _whole_if_exclusive(card, holdings)


def _offers(card: Card, reservations: Sequence[Reservation]) -> Counter[Who]:
    """Returns what each idle holder would free by giving way."""
    here = [r for r in reservations if r.uuid == card.uuid]
    idle = {r.process for r in here if r.state == "yielding"}
    offers: Counter[Who] = Counter()
    for r in here:
        if r.process in idle and r.state in ("granted", "chosen", "yielding"):
            offers[r.process] = max(offers[r.process], r.size, r.used)
    return _whole_if_exclusive(card, offers)


def _whole_if_exclusive(card: Card, sizes: Counter[Who]) -> Counter[Who]:
    whole = card.compute_mode == "exclusive"
    return Counter(dict.fromkeys(sizes, card.total or 0)) if whole else sizes


def rooms(
    cards: Sequence[Card], reservations: Sequence[Reservation], asker: Asker, own: Request | None
) -> dict[str, Room]:
    """Returns the room that an asker may have on each GPU that has figures, by UUID.

    `own` is its request. With none, it comes after all that wait.
    """
    known = [card for card in cards if card.total is not None and card.free is not None]
    found = {card.uuid: room_on(card, reservations, asker) for card in known}
    if not any(r.state == "waiting" for r in reservations):
        return found
    own = own or Request(Reservation(asker.pid, "", 0, "waiting", is_over_quota=True))
    queue = Queue(cards, reservations, own)
    limits, ahead = queue.allowance(own)
    for card in known:
        room, limit = found[card.uuid], limits[card.uuid]
        withheld = max(0, queue.rooms[card.uuid] - max(0, limit))
        reasons = [
            f"{describe(entry, card, asker)} is ahead in the queue for {format_size(entry.size)}"
            for entry in (request.entry for request in ahead[card.uuid])
        ]
        if withheld and own.quota_left < limit + 1:
            left = format_size(max(0, limit))
            reasons.insert(0, f"while other users wait, your quota leaves you {left}")
        found[card.uuid] = Room(room.size - withheld, room.overhead, (*room.holders, *reasons))
    return found


def should_give_way(pid: int, cards: Sequence[Card], reservations: Sequence[Reservation]) -> bool:
    """Returns whether a process of this container that is ``yielding`` should suspend now."""
    me = (0, pid)
    uuids = {r.uuid for r in reservations if r.state == "yielding" and r.process == me}
    if any(r.state == "wanting" and r.uuid in uuids and r.process != me for r in reservations):
        return True
    return any(me in leaving for _, leaving in Queue(cards, reservations).giving_way())


class Standing:
    """What a request learns while it waits. It posts that, so that all rank it alike."""

    def __init__(self, entry: Reservation) -> None:
        self.request = Request(entry)
        self._served: set[tuple[Who, int]] | None = None
        self._hopeful_at = -math.inf

    def _change(self, **fields: Any) -> None:
        self.request = replace(self.request, entry=replace(self.request.entry, **fields))

    def ask(self, size: int, needs: Mapping[str, int], gpus: int) -> None:
        """Notes what the request is for: a share of this size, which needs this new room."""
        self.request = replace(self.request, needs=needs)
        self._change(size=size, gpus=gpus)

    def look(
        self, reservations: Sequence[Reservation], quota: float, kept: Collection[Who] = ()
    ) -> Request:
        """Counts who has been served since the last look, and returns the request as it stands."""
        entry, needs = self.request.entry, self.request.needs
        granted = {(r.lender, r.ticket): r for r in reservations if r.state == "granted"}
        held = held_by_user(reservations)[entry.user]
        if self._served is None:  # A user who holds nothing has gone longer without a turn.
            passed = 0 if held else 1
        else:
            new = [r for key, r in granted.items() if key not in self._served and r.uuid in needs]
            # Only older requests start the count anew, and those run out.
            is_users_turn = any(r.user == entry.user and r.ticket < entry.ticket for r in new)
            passed = 0 if is_users_turn else min(entry.passed + len(new), _MOST_PASSES)
        self._served = set(granted)
        left = max(0, quota - held) / entry.gpus
        others_wait = any(r.state == "waiting" and r.user != entry.user for r in reservations)
        self.request = replace(self.request, quota_left=left, kept=kept)
        self._change(
            passed=passed, is_over_quota=others_wait and min(needs.values(), default=0) > left
        )
        return self.request

    def judge(
        self, cards: Sequence[Card], reservations: Sequence[Reservation], now: float
    ) -> Reservation:
        """Notes whether the request is hopeless, and returns the entry to post."""
        if not Queue(cards, reservations).is_hopeless(self.request):
            self._hopeful_at = now
        self._change(is_hopeless=now > self._hopeful_at + _LINGERING)
        return self.request.entry
