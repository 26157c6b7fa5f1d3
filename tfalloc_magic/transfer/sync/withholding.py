"""Chooses what to leave out of a transfer that is too large, so that the rest can go."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping

from tfalloc_magic.transfer.sync.shared_objects import Entry

_STEP = 8
"""Each choice takes at least this part of the whole, so that the attempts stay few."""


def largest(
    roots: Iterable[Entry],
    links: Mapping[Entry, list[Entry]],
    sizes: Mapping[Entry, int],
    is_container: Callable[[Entry], bool],
) -> list[Entry]:
    """Returns the entries to withhold, among those that have `sizes`: the largest values'.

    A value goes whole or not at all, since half a model is of no use. Only a container gives up a
    single large item.
    """
    tops, children, weights = _spanning_forest([*roots], links, sizes)
    wanted = sum(sizes.values()) // _STEP + 1
    chosen, taken = [], 0
    for node in sorted(tops, key=weights.__getitem__, reverse=True):
        while is_container(node) and children[node]:
            if weights[item := max(children[node], key=weights.__getitem__)] < wanted:
                break
            node = item
        stack = [(node, False)]
        while stack:
            entry, in_new = stack.pop()
            # The new parts of a new value need no mark: they go only if another value needs them.
            if entry in sizes and (entry.shared or not in_new):
                chosen.append(entry)
                in_new = not entry.shared
            stack += [(child, in_new) for child in children[entry]]
        if (taken := taken + weights[node]) >= wanted:
            break
    return chosen


def _spanning_forest(
    roots: list[Entry], links: Mapping[Entry, list[Entry]], sizes: Mapping[Entry, int]
) -> tuple[list[Entry], dict[Entry, list[Entry]], dict[Entry, int]]:
    """Gives each entry one holder. Returns those with none, the parts of each, and its weight."""
    tops: list[Entry] = []
    children: dict[Entry, list[Entry]] = defaultdict(list)
    weights: dict[Entry, int] = {}
    # An object may have been changed and then dropped, so that no root reaches it.
    for starts in (roots, *([entry] for entry in sizes)):
        queue = [entry for entry in dict.fromkeys(starts) if entry not in weights]
        tops += queue
        weights.update((entry, sizes.get(entry, 0)) for entry in queue)
        for parent in queue:  # It grows.
            for child in links.get(parent, ()):
                if child not in weights:
                    weights[child] = sizes.get(child, 0)
                    children[parent].append(child)
                    queue.append(child)
    for entry in reversed(weights):
        weights[entry] += sum(weights[child] for child in children[entry])
    return tops, children, weights
