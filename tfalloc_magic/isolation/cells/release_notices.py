"""Words what a release has cost, would cost, or is waiting for, with advice for the occasion."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from tfalloc_magic.isolation.transfer.messages import Receipt
from tfalloc_magic.isolation.workers.protocol import Forecast
from tfalloc_magic.system.units import format_duration

_MAX_NAMES = 12


@dataclass(frozen=True)
class Occasion:
    """Why a worker is released."""

    explanation: str
    """The sentences that follow the notices of a loss. Without any, the worker was not kept."""
    remedy: str
    """What would have prevented a loss. Reducers always advise `keep`, and this takes its place."""

    def reword(self, text: str) -> str:
        """Puts the remedy in a notice."""
        return text.replace("`keep`", self.remedy)


END_OF_CELL = Occasion("", "`keep`")
REQUESTED = Occasion(
    "The worker was released on request. `%tfalloc release --dry-run` lists such losses first.",
    "one worker throughout",
)
OTHER_SETTINGS = Occasion(
    "The worker was released because the settings have changed, which takes a new one.",
    "the same settings throughout",
)


def after_idle(seconds: float) -> Occasion:
    """Returns the occasion of the timer."""
    return Occasion(
        f"The worker was released after {format_duration(seconds)} idle. A longer `idle=` puts "
        "the release off, and `idle=never` prevents it.",
        "a longer `idle=`",
    )


def listed(names: Collection[str]) -> str:
    """Joins names, and counts those that would make the line too long."""
    shown, more = [*names][:_MAX_NAMES], len(names) - _MAX_NAMES
    return ", ".join(shown) + (f" and {more} more" if more > 0 else "")


def _by_reason(reasons: Mapping[str, str], outcome: str) -> list[str]:
    return [
        f"{listed([name for name in reasons if reasons[name] == why])} {outcome}: {why}."
        for why in dict.fromkeys(reasons.values())
    ]


def released(receipt: Receipt, unfinished: list[str], occasion: Occasion) -> list[str]:
    """Returns the notices about a worker's end, and rewords the placeholders that it leaves."""
    lines = receipt.losses + _by_reason(receipt.undelivered, "did not come back in full")
    if unfinished:
        advice = "" if occasion.explanation else " Wait for them in the cell, or use keep."
        lines.append(
            f"These were still running, and ended with the worker: {listed(unfinished)}.{advice}"
        )
    if occasion.explanation:
        for placeholder in receipt.placeholders:
            placeholder._reword(occasion.reword, f"Make it again. {occasion.explanation}")
        if lines:
            lines = [*map(occasion.reword, lines), occasion.explanation]
    return lines + receipt.notices


def held(undelivered: Mapping[str, str], may_give_up: bool) -> list[str]:
    """Returns the notices about a worker that stays for these variables."""
    release = "tries once more, and then gives up" if may_give_up else "tries again"
    return [
        *_by_reason(undelivered, "could not be brought back"),
        f"The worker is not released, and holds its GPU until {listed(undelivered)} is saved or "
        "given up. A cell that starts with a plain `%%tf_isolated` runs in that worker: save the "
        f"value there, and then `del` it. `%tfalloc release` {release}.",
    ]


def costs(found: Forecast, undelivered: Mapping[str, str]) -> list[str]:
    """Returns a sentence for each thing that a release would end, lose or be held for."""
    lines = [f"{work} would be ended." for work in found.unfinished]
    lines += map(REQUESTED.reword, found.losses)
    lines += _by_reason(undelivered, "would be lost, unless one more try succeeds")
    new = {name: why for name, why in found.withheld.items() if name not in undelivered}
    return lines + _by_reason(new, "would keep the worker from its release")


def forecast(found: Forecast, undelivered: Mapping[str, str]) -> str:
    """Returns the answer to `%tfalloc release --dry-run`."""
    lines = costs(found, undelivered)
    if not lines:
        return "A release would end nothing that is running, and lose no value."
    return "\n".join(["At a release:", *(f"- {line}" for line in lines)])
