"""Which GPUs a process was given, and which of them a ``gpu`` setting means. Pure."""

import re

from tfalloc_magic.errors import NoSuchCardError, SettingsError
from tfalloc_magic.gpus.model import Card, Snapshot
from tfalloc_magic.settings import GpuChoice

Given = dict[int, list[Card]]
"""The GPUs by the number that the user types. A GPU in MIG mode is a list of its slices."""


def label(card: Card) -> str:
    """Returns a GPU's name for messages, with nvidia-smi's number."""
    return f"GPU {card.index}" + ("" if card.mig_index is None else f" MIG slice {card.mig_index}")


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
