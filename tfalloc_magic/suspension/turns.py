"""Takes turns on a GPU, through the registry.

A process with a share takes its turn by queueing for the share. One with no share may want the
whole GPU, so it *makes way*: it asks all idle holders to suspend. The signs for that are
reservations that reserve nothing; `Reservation` says what each means.
"""

import time
from collections.abc import Collection, Mapping

from tfalloc_magic.gpus import reservations
from tfalloc_magic.gpus.model import Card, Snapshot
from tfalloc_magic.gpus.registry import Reservation, ReservationState, read
from tfalloc_magic.settings import Settings
from tfalloc_magic.shares.claims import RoomRequest
from tfalloc_magic.shares.environment import given_mask
from tfalloc_magic.shares.planner import given_cards
from tfalloc_magic.system.notices import mention
from tfalloc_magic.system.units import GIB, MIB, format_size

_MARGIN = 64 * MIB
"""A restore asks for this much more than the process held, as it cannot be tried twice."""
_PATIENCE, _SLOWEST_RATE = 15.0, GIB // 2
"""Idle holders get this many seconds to give way, and one more for each so many bytes."""


def read_gpus() -> Snapshot:
    """Returns the GPUs with their memory and pids."""
    # Late, so that neither a default nor a template loads it.
    from tfalloc_magic.gpus import sampler

    return sampler.cards()


def posted(gpus: Collection[str], *states: ReservationState) -> list[Reservation]:
    """Returns the entries of all processes that are in one of these states on these GPUs."""
    return [r for r in read(Reservation) if r.uuid in gpus and r.state in states] if gpus else []


def any_rest() -> bool:
    """Returns whether any process is suspended, or would suspend if it were asked."""
    return bool(reservations.states() & {"suspended", "yielding"})


def listed(pid: int, card: Card) -> int:
    """Returns what the driver lists for a process on a GPU. In a container that may be nothing."""
    return sum(process.memory or 0 for process in card.processes if process.pid == pid)


def held_by(pid: int, gpus: Collection[str]) -> dict[str, int]:
    """Returns the most that a process can be holding on each of these GPUs."""
    cards = [card for card in read_gpus().cards if card.uuid in gpus]
    return dict.fromkeys(gpus, 0) | {c.uuid: listed(pid, c) or c.used or 0 for c in cards}


def first_gpu() -> list[str]:
    """Returns the GPU on which a framework starts unless it is told otherwise, if there is one."""
    return [cards[0].uuid for cards in given_cards(read_gpus(), given_mask()).values()][:1]


def needs(shares: Mapping[str, int], sizes: Mapping[str, int]) -> dict[str, int]:
    """Returns the room with which a process resumes: its share, or more than has left the GPU."""
    restored = {uuid: size + _MARGIN for uuid, size in sizes.items()}
    both = {uuid: max(shares.get(uuid, 0), restored.get(uuid, 0)) for uuid in (*shares, *sizes)}
    return {uuid: size for uuid, size in both.items() if size}


def room(
    pid: int,
    owner: int,
    shares: Mapping[str, int],
    sizes: Mapping[str, int],
    patience: float,
    own_use: Mapping[str, int] = {},
) -> RoomRequest:
    """Returns the request for that room. A kernel's workers may use what the restore leaves of it.

    `own_use` is what the process takes itself to be holding, for where the driver does not say.
    """
    needed = needs(shares, sizes)
    return RoomRequest(
        Settings(wait=patience),
        owner,
        ignores_workers=True,
        pid=pid,
        own_use={c.uuid: listed(pid, c) or own_use.get(c.uuid, 0) for c in read_gpus().cards},
        workers_part={uuid: needed[uuid] - size - _MARGIN for uuid, size in sizes.items()},
        needs=needed,
    )


def await_way(gpus: Collection[str], always: bool = False) -> int:
    """Waits for the idle holders of these GPUs to give way, if they hold more than is free.

    The caller has posted ``wanting``. Returns the bytes that it has waited for.
    """
    offers = posted(gpus, "yielding")
    held = {uuid: sum(offer.size for offer in offers if offer.uuid == uuid) for uuid in gpus}
    cards = read_gpus().cards if offers else ()
    short = [c.uuid for c in cards if held.get(c.uuid, 0) > (0 if always else c.free or 0)]
    if size := sum(held[uuid] for uuid in short):
        mention(f"Waiting for idle notebooks to give back {format_size(size)}.")
    deadline = time.monotonic() + _PATIENCE + size / _SLOWEST_RATE
    # A restore that is under way has looked at the free memory already.
    while (posted(short, "yielding") or posted(gpus, "restoring")) and time.monotonic() < deadline:
        time.sleep(0.05)
    return size
