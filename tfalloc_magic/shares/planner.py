"""Turns settings and a picture of the machine into a plan. Pure."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from tfalloc_magic.errors import NoSuchCardError, SettingsError, ShareError
from tfalloc_magic.gpus import turns
from tfalloc_magic.gpus.model import Card, Snapshot
from tfalloc_magic.gpus.registry import Reservation
from tfalloc_magic.gpus.room import Asker, Room
from tfalloc_magic.settings import GpuChoice, Settings
from tfalloc_magic.shares.plan import (
    Grant,
    Plan,
    check,
    headroom_of,
    label,
    smallest_share,
    too_small,
)
from tfalloc_magic.system.units import MIB, format_size


class NotFreeError(ShareError):
    """The share could fit, but others have the memory."""

    def __init__(
        self, message: str, wanted: str = "", needs: dict[str, int] | None = None, gpus: int = 0
    ) -> None:
        super().__init__(message)
        self.wanted = wanted
        self.needs = needs or {}
        """Bytes to queue for, by the GPU's UUID."""
        self.gpus = gpus or len(self.needs) or 1
        """How many of those GPUs it takes."""


@dataclass(frozen=True)
class Machine:
    """All that the planner knows about the machine, as one process sees it."""

    snapshot: Snapshot
    mask: str | None = None
    """The inherited CUDA_VISIBLE_DEVICES."""
    reservations: Sequence[Reservation] = ()
    asker: Asker = field(default_factory=Asker)
    host_free: int | None = None
    """Host memory that could back unified memory."""
    can_page: bool = True
    """Whether the operating system lets CUDA page between the GPU and the host."""
    request: turns.Request | None = None
    """The asker's place in the queue. With none, it comes after all that wait."""

    def rooms(self) -> dict[str, Room]:
        """Returns the room on each GPU by its UUID, where the driver gives figures."""
        return turns.rooms(self.snapshot.cards, self.reservations, self.asker, self.request)


def make_plan(settings: Settings, machine: Machine) -> Plan:
    """Returns the plan. Raises NotFreeError if waiting could help, and another error if not."""
    choice = settings.gpu or GpuChoice("all")
    check(settings)
    cards = candidates(choice, machine.snapshot, machine.mask)
    if choice.kind == "none":
        return Plan(mask="")
    if not cards:
        # CUDA might still reach a GPU that has failed in NVML, and would then have no cap on it.
        hidden = "" if any(card.error for card in machine.snapshot.cards) else None
        return Plan(mask=hidden, note=why_no_gpu(machine.snapshot, machine.mask))
    count = choice.count or len(cards)

    needs, refusals = {}, []
    for card in cards:
        try:
            needs[card.uuid] = _need(settings, card, machine)
        except ShareError as refusal:
            refusals.append(refusal)
    if len(needs) < count:
        raise refusals[0]

    capped, rooms = _is_capped(settings), machine.rooms()
    possible = [card for card in cards if card.uuid in needs]
    short = [c for c in possible if not _fits(needs[c.uuid], rooms.get(c.uuid))]
    fitting = [card for card in possible if card not in short]
    note = ""
    if len(fitting) < count:
        if capped or choice.kind == "auto" or settings.wait:
            raise _not_free(settings, choice, short, needs, rooms)
        # With no share asked for, the code may not need the GPU at all.
        fitting = possible
        note = f"{label(short[0])} is full: {_holders(rooms[short[0].uuid])}."
    if choice.kind == "auto":
        fitting = _freest_first(fitting, rooms)[:count]
    if capped or choice.kind == "auto":
        note = note or _unchecked(fitting)
    grants = tuple(_grant(settings, card, rooms) for card in fitting)
    if settings.unified:
        _check_host(grants, machine)
    # With every GPU and no cap the mask is left alone, unless it must hide a broken GPU or a slice.
    all_plain = not any(c.error or c.mig_index is not None for c in machine.snapshot.cards)
    inherits = choice.kind == "all" and not capped and all_plain
    return Plan(
        grants,
        # CUDA counts the fastest GPU first and nvidia-smi counts by bus. UUIDs mean one thing.
        None if inherits else ",".join(grant.uuid for grant in grants),
        headroom_of(settings),
        settings.growth is not False,
        bool(settings.unified),
        note,
        capped and settings.cap != "tensorflow",
    )


def _unchecked(cards: list[Card]) -> str:
    """Returns the note for GPUs that were granted with no figure for their free memory."""
    blind = next((card for card in cards if card.free is None and "free" in card.unknown), None)
    return (
        f"How much of {label(blind)} is free is not known: {blind.unknown['free']}" if blind else ""
    )


def _freest_first(cards: list[Card], rooms: dict[str, Room]) -> list[Card]:
    return sorted(cards, key=lambda card: -rooms[card.uuid].size if card.uuid in rooms else 0)


def _is_capped(settings: Settings) -> bool:
    return settings.frac is not None or settings.mem is not None or bool(settings.unified)


def _asked(settings: Settings, card: Card) -> int | None:
    """Returns the share in bytes, or None for whatever is free."""
    if settings.frac is None or (settings.frac == 1 and not settings.unified):
        return settings.mem
    return int(settings.frac * (card.total or 0))


def _need(settings: Settings, card: Card, machine: Machine) -> int:
    """Returns the room that the GPU must have. Raises if even an empty GPU would not do."""
    if card.total is None and _is_capped(settings) and settings.mem is None:
        raise ShareError(f"The driver gives no size for {label(card)}. Give the share as mem=.")
    if settings.unified and card.integrated:
        raise ShareError(f"{label(card)} already uses the host's memory. Leave out unified=on.")
    if settings.unified and not machine.can_page:
        raise ShareError("Unified memory cannot exceed the GPU on WSL. Leave out unified=on.")
    if settings.unified and card.compute_capability and card.compute_capability < (6, 0):
        raise ShareError(
            f"{label(card)} ({card.name}) cannot page unified memory: that needs compute "
            "capability 6.0 or later. Leave out unified=on."
        )
    asked = _asked(settings, card)
    if asked is not None and asked < smallest_share(settings):
        raise ShareError(f"On {label(card)}: {too_small(settings, asked)}")
    need = smallest_share(settings) if asked is None or settings.unified else asked
    if _is_capped(settings) and card.total is not None and need > card.total:
        raise ShareError(
            f"{label(card)} ({card.name}) has {card.total // MIB} MiB, less than the "
            f"{format_size(need)} asked for. Write frac=1 for all that is free"
            + ("." if card.integrated else ", or add unified=on to exceed the GPU.")
        )
    return need


def _fits(need: int, room: Room | None) -> bool:
    return room is None or need <= room.size + room.slack(need)


def _grant(settings: Settings, card: Card, rooms: dict[str, Room]) -> Grant:
    """Returns the share and the reservation on a GPU that fits."""
    share, room = _asked(settings, card), rooms.get(card.uuid)
    if not _is_capped(settings):  # A small reservation makes the next gpu=auto choose another GPU.
        reserve = headroom_of(settings) if settings.gpu and settings.gpu.kind == "auto" else 0
    elif room is None:
        reserve = share or 0
    else:
        reserve = min(share or room.size, room.size)
        share = share if share and settings.unified else reserve
        if share < (least := smallest_share(settings)):
            error = _not_free(settings, GpuChoice("all"), [card], {card.uuid: least}, rooms)
            raise NotFreeError(str(error), error.wanted)
    return Grant(label(card), card.uuid, card.name, card.total, share, reserve)


def _check_host(grants: Sequence[Grant], machine: Machine) -> None:
    """Refuses unified memory that the host could not back, since that can hang a GPU."""
    spill = sum((grant.share or 0) - grant.reserve for grant in grants)
    if machine.host_free is not None and spill > machine.host_free:
        most = min(grant.reserve for grant in grants) + machine.host_free // len(grants)
        raise ShareError(
            f"With unified=on, {format_size(spill)} of this share would live in the host's memory, "
            f"which has {format_size(machine.host_free)} free. The most that can be backed is "
            f"mem={most // MIB}MiB."
        )


def _holders(room: Room) -> str:
    """Returns the first few of those who hold a GPU's memory."""
    more = f"; and {len(room.holders) - 6} more" if len(room.holders) > 6 else ""
    return "; ".join(room.holders[:6]) + more or "the driver does not say who holds the rest"


def _not_free(
    settings: Settings,
    choice: GpuChoice,
    short: list[Card],
    needs: dict[str, int],
    rooms: dict[str, Room],
) -> NotFreeError:
    """Returns the refusal for GPUs that are `short` of room, with the largest share that fits."""
    if choice.kind == "auto":
        short = _freest_first(short, rooms)
        where = "any GPU" if choice.count == 1 else f"each of {choice.count} GPUs"
        # The largest share is set by the best of the GPUs that are still missing.
        card = short[(choice.count or 1) - (len(needs) - len(short)) - 1]
        largest = rooms[card.uuid].size
    else:
        card = min(short, key=lambda card: rooms[card.uuid].size / (card.total or 1))
        where, largest = label(card), min(rooms[card.uuid].size for card in short)
    wanted = f"{format_size(needs[card.uuid])} on {where}"
    if largest // MIB * MIB >= smallest_share(settings):
        frac = math.floor(100 * rooms[card.uuid].size / (card.total or 1)) / 100
        usable = frac * (card.total or 0) >= smallest_share(settings)
        also = f" or frac={frac:g}" if usable else ""
        fits = f"The largest share that fits is mem={largest // MIB}MiB{also}."
    else:
        fits = "No share fits now."
    lines = [f"There is no room for {wanted}. {fits}"]
    lines += [f"  {label(card)}: {_holders(rooms[card.uuid])}." for card in short[:8]]
    return NotFreeError("\n".join(lines), wanted, needs, choice.count or 0)


def plan_room(needs: dict[str, int], machine: Machine) -> Plan:
    """Plans these bytes on each GPU, by UUID. Raises NotFreeError unless all of them are free."""
    cards = {card.uuid: card for card in machine.snapshot.cards}
    grants, rooms = [], machine.rooms()
    for uuid, need in needs.items():
        if uuid not in rooms:
            raise ShareError(machine.snapshot.error or f"The driver gives no figures for {uuid}.")
        card, room = cards[uuid], rooms[uuid]
        # A process that had filled its GPU cannot have a margin as well.
        need = min(need, card.total or need)
        if not _fits(need, room):
            wanted = f"{format_size(need)} on {label(card)}"
            text = f"There is no room for {wanted}.\n  {label(card)}: {_holders(room)}."
            raise NotFreeError(text, wanted, needs)
        size = min(need, room.size)
        grants.append(Grant(label(card), uuid, card.name, card.total, size, size))
    return Plan(tuple(grants))


Given = dict[int, list[Card]]
"""The GPUs by the number that the user types. A GPU in MIG mode is a list of its slices."""


def given_cards(snapshot: Snapshot, mask: str | None) -> Given:
    """Returns the GPUs that a mask gives.

    It reads the mask as CUDA does: an invalid entry ends it, and a repeated one voids it.
    """
    by_index: Given = {}
    for card in snapshot.cards:
        by_index.setdefault(card.index, []).append(card)
    if mask is None:
        return by_index
    given: Given = {}
    for entry in (entry.strip() for entry in mask.split(",")):
        if number := re.match(r"[0-9]{1,9}", entry):
            found = by_index.get(int(number[0]), [])
        else:
            found = [c for c in snapshot.cards if len(entry) > 4 and c.uuid.startswith(entry)]
            found = found if len(found) == 1 else []
        if not found:
            break
        if any(card in earlier for card in found for earlier in given.values()):
            return {}
        given[len(given)] = found
    return given


def why_no_gpu(snapshot: Snapshot, mask: str | None) -> str:
    """Returns the reason why a process with this mask has no GPU."""
    if snapshot.error:
        return snapshot.error
    if not snapshot.cards:
        return "This machine has no GPU."
    if lost := [c for cards in given_cards(snapshot, mask).values() for c in cards if c.error]:
        return f"{label(lost[0])} does not answer: {lost[0].error}"
    return f"CUDA_VISIBLE_DEVICES={mask!r} gives this process no GPU."


def candidates(choice: GpuChoice, snapshot: Snapshot, mask: str | None) -> list[Card]:
    """Returns the GPUs that are named, or that ``auto`` may choose from. Empty means the CPU."""
    if choice.kind == "none":
        return []
    given = given_cards(snapshot, mask)
    offer = _on_offer(given, snapshot, mask)
    if choice.kind == "named":
        named = [_named(name, given, offer) for name in choice.names]
        if len({card.uuid for card in named}) < len(named):
            raise SettingsError(f"gpu={choice} names a GPU twice.")
        if len(named) > 1 and any(card.mig_index is not None for card in named):
            raise SettingsError(f"gpu={choice}: CUDA lets a process use a MIG slice only alone.")
        return named
    working = [card for cards in given.values() for card in cards if not card.error]
    whole = [card for card in working if card.mig_index is None]
    if choice.kind == "all":
        return whole or working[:1]  # A MIG slice can only be used alone.
    if choice.count == 1 or not working:
        return working
    if len(whole) < (choice.count or 0):
        raise NoSuchCardError(f"gpu={choice} needs {choice.count} whole GPUs. {offer}")
    return whole


def _named(name: str, given: Given, offer: str) -> Card:
    """Returns the GPU for a number, a number:slice, or the start of a UUID."""
    if name[0].isdigit():
        number, _, part = name.partition(":")
        found = [c for c in given.get(int(number), []) if not part or c.mig_index == int(part)]
    else:
        found = [card for cards in given.values() for card in cards if card.uuid.startswith(name)]
    if not found:
        raise NoSuchCardError(f"There is no GPU {name} here. {offer}")
    if len(found) > 1:
        reason = "is split into MIG slices" if name.isdigit() else "matches several GPUs"
        raise NoSuchCardError(f"gpu={name} {reason}: name one, or write gpu=auto. {offer}")
    if found[0].error:
        raise NoSuchCardError(f"{label(found[0])} does not answer: {found[0].error} {offer}")
    return found[0]


def _on_offer(given: Given, snapshot: Snapshot, mask: str | None) -> str:
    """Returns the sentence that ends a refusal, by saying what could be written instead."""
    if not given:
        return f"{why_no_gpu(snapshot, mask)} Write gpu=none to run on the CPU."
    offers = [
        f"gpu={number}{f':{card.mig_index}' if len(cards) > 1 else ''} "
        f"({'' if mask is None else label(card) + ', '}{card.name})"
        for number, cards in given.items()
        for card in cards
    ]
    source = "This machine has" if mask is None else f"CUDA_VISIBLE_DEVICES={mask} gives"
    return f"{source} {', '.join(offers)}."
