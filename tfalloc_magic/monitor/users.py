"""Adds up what each user holds on the GPUs, and how much of that is idle."""

from dataclasses import dataclass

from tfalloc_magic.monitor.view_model import Holding, View, total


@dataclass(frozen=True)
class Totals:
    """One user's part of the GPUs, in bytes. The fields are public, as JSON."""

    user: str | None
    """`None` for the processes whose owner is unknown."""
    held: int | None
    reserved: int
    """What the user's shares keep free beyond that."""
    idle: int | None
    """What the user's idle processes hold or reserve."""
    gpus: list[str]
    idle_since: float | None = None
    """This and the fields below are of the process that has been idle for longest."""
    idle_at_least: bool = False
    idle_owner: str | None = None
    idle_pid: int | None = None


def totals(view: View) -> list[Totals]:
    """Returns the users who hold or reserve GPU memory, the one with the most first."""
    by_user: dict[str | None, list[Holding]] = {}
    for place in view.places if view.snapshot.cards else ():
        for holding in place.holdings:
            if holding.state in ("held", "reserved"):
                by_user.setdefault(holding.process.user, []).append(holding)
    found = [_add_up(user, holdings, view) for user, holdings in by_user.items()]
    return sorted(found, key=lambda user: -(user.held or 0) - user.reserved)


def _add_up(user: str | None, holdings: list[Holding], view: View) -> Totals:
    idle = [holding for holding in holdings if holding.process.idle_since is not None]
    sums = (
        total(holding.memory for holding in holdings),
        sum(holding.unused_share for holding in holdings),
        total(size for holding in idle for size in (holding.memory, holding.unused_share)),
    )
    gpus = list(dict.fromkeys(holding.place for holding in holdings))
    if not idle:
        return Totals(user, *sums, gpus)
    first = min((holding.process for holding in idle), key=lambda process: process.idle_since or 0)
    return Totals(
        user, *sums, gpus, first.idle_since, first.idle_at_least, view.name(first), first.pid
    )
