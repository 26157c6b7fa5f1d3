"""Settings and a picture of the machine in, a Plan out. Pure."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from tfalloc_magic.errors import ShareError
from tfalloc_magic.gpus.model import Card, Snapshot
from tfalloc_magic.gpus.registry import Reservation
from tfalloc_magic.settings import GpuChoice, Settings
from tfalloc_magic.shares.gpu_choice import candidates, label, why_no_card
from tfalloc_magic.shares.plan import Grant, Plan, check, headroom_of, smallest_share, too_small
from tfalloc_magic.shares.room import Asker, Room, room_on
from tfalloc_magic.units import MIB, format_size


class NotFreeError(ShareError):
    """The share could fit, but others have the memory."""

    def __init__(self, message: str, wanted: str = "", needs: dict[str, int] | None = None) -> None:
        super().__init__(message)
        self.wanted = wanted
        self.needs = needs or {}
        """Bytes to queue for, by the GPU's UUID."""


@dataclass(frozen=True)
class Machine:
    snapshot: Snapshot
    mask: str | None = None
    """The inherited CUDA_VISIBLE_DEVICES."""
    reservations: Sequence[Reservation] = ()
    asker: Asker = field(default_factory=Asker)
    host_free: int | None = None
    """Host memory that could back unified memory."""
    can_page: bool = True
    """Whether the operating system lets CUDA page between the GPU and the host."""

    def room(self, card: Card) -> Room | None:
        return room_on(card, self.reservations, self.asker)


def make_plan(settings: Settings, machine: Machine) -> Plan:
    choice = settings.gpu or GpuChoice("all")
    check(settings)
    cards = candidates(choice, machine.snapshot, machine.mask)
    if choice.kind == "none":
        return Plan(mask="")
    if not cards:
        return Plan(note=why_no_card(machine.snapshot, machine.mask))
    count = choice.count or len(cards)

    possible, refusals = [], []
    for card in cards:
        try:
            possible.append((card, _need(settings, card, machine), machine.room(card)))
        except ShareError as refusal:
            refusals.append(refusal)
    if len(possible) < count:
        raise refusals[0]

    capped = _is_capped(settings)
    short = [(c, need, room) for c, need, room in possible if room and not _fits(need, room)]
    fitting = [entry for entry in possible if entry not in short]
    note = ""
    if len(fitting) < count:
        if capped or choice.kind == "auto" or settings.wait:
            raise _not_free(settings, choice, short, {c.uuid: need for c, need, _ in possible})
        # With no share asked for, the code may not need the GPU at all.
        fitting = possible
        note = f"{label(short[0][0])} is full: {_holders(short[0][2])}."
    if choice.kind == "auto":
        fitting = sorted(fitting, key=lambda entry: -entry[2].size if entry[2] else 0)[:count]
    grants = tuple(_grant(settings, card, room) for card, _, room in fitting)
    if settings.unified:
        _check_host(grants, machine)
    inherits = (
        choice.kind == "all" and not capped and not any(c.error for c in machine.snapshot.cards)
    )
    inherits = inherits and all(card.mig_index is None for card in machine.snapshot.cards)
    return Plan(
        grants,
        # CUDA counts the fastest GPU first and nvidia-smi counts by bus. UUIDs mean one thing.
        None if inherits else ",".join(grant.uuid for grant in grants),
        headroom_of(settings),
        settings.growth is not False,
        bool(settings.unified),
        note,
    )


def _is_capped(settings: Settings) -> bool:
    return settings.frac is not None or settings.mem is not None or bool(settings.unified)


def _asked(settings: Settings, card: Card) -> int | None:
    """The share in bytes; ``None`` for whatever is free."""
    if settings.frac is None or (settings.frac == 1 and not settings.unified):
        return settings.mem
    return int(settings.frac * (card.total or 0))


def _need(settings: Settings, card: Card, machine: Machine) -> int:
    """The room that the GPU must have. Raises if even an empty GPU would not do."""
    if card.total is None and _is_capped(settings) and settings.mem is None:
        raise ShareError(f"The driver gives no size for {label(card)}. Give the share as mem=.")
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
            f"{format_size(need)} asked for. Write frac=1 for all that is free, or add unified=on "
            "to exceed the GPU."
        )
    return need


def _fits(need: int, room: Room) -> bool:
    """Crumbs may shorten a share a little, never by much."""
    return need <= room.size + min(room.crumbs, need // 50)


def _grant(settings: Settings, card: Card, room: Room | None) -> Grant:
    share = _asked(settings, card)
    if not _is_capped(settings):
        reserve = headroom_of(settings) if settings.gpu and settings.gpu.kind == "auto" else 0
    elif room is None:
        reserve = share or 0
    else:
        reserve = min(share or room.size, room.size)
        share = share if share and settings.unified else reserve
        if share < smallest_share(settings):
            raise _not_free(
                settings, GpuChoice("all"), [(card, smallest_share(settings), room)], {}
            )
    return Grant(label(card), card.uuid, card.name, card.total, share, reserve)


def _check_host(grants: Sequence[Grant], machine: Machine) -> None:
    spill = sum((grant.share or 0) - grant.reserve for grant in grants)
    if machine.host_free is not None and spill > machine.host_free:
        most = min(grant.reserve for grant in grants) + machine.host_free // len(grants)
        raise ShareError(
            f"With unified=on, {format_size(spill)} of this share would live in the host's memory, "
            f"which has {format_size(machine.host_free)} free. The most that can be backed is "
            f"mem={most // MIB}MiB."
        )


def _holders(room: Room) -> str:
    more = f"; and {len(room.holders) - 6} more" if len(room.holders) > 6 else ""
    return "; ".join(room.holders[:6]) + more or "the driver does not say who holds the rest"


def _not_free(
    settings: Settings,
    choice: GpuChoice,
    short: list[tuple[Card, int, Room]],
    needs: dict[str, int],
) -> NotFreeError:
    if choice.kind == "auto":
        short = sorted(short, key=lambda entry: -entry[2].size)
        where = "any GPU" if choice.count == 1 else f"each of {choice.count} GPUs"
        # The largest share is set by the best of the GPUs that are still missing.
        card, need, room = short[(choice.count or 1) - (len(needs) - len(short)) - 1]
    else:
        card, need, room = min(short, key=lambda entry: entry[2].size / (entry[0].total or 1))
        where = label(card)
    wanted = f"{format_size(need)} on {where}"
    largest = room.size if choice.kind == "auto" else min(entry[2].size for entry in short)
    if largest // MIB * MIB >= smallest_share(settings):
        frac = math.floor(100 * room.size / (card.total or 1)) / 100
        usable = frac * (card.total or 0) >= smallest_share(settings)
        also = f" or frac={frac:g}" if usable else ""
        fits = f"The largest share that fits is mem={largest // MIB}MiB{also}."
    else:
        fits = "No share fits now."
    lines = [f"There is no room for {wanted}. {fits}"]
    lines += [f"  {label(card)}: {_holders(room)}." for card, _, room in short[:8]]
    return NotFreeError("\n".join(lines), wanted, needs)
