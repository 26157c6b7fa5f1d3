"""One comparison for each row: ours beside a baseline that was measured in the same run."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Row:
    what: str
    ours: float
    baseline: float
    baseline_name: str
    unit: str = "s"
    goal: str = ""
    met: bool | None = None


HEADER = (
    "| What | Ours | Baseline | | Ours / baseline | Goal | Met |\n|---|--:|---|--:|--:|---|---|"
)


def markdown(row: Row) -> str:
    def figure(value: float) -> str:
        return f"{value:,.0f} {row.unit}" if value >= 1000 else f"{value:.3g} {row.unit}"

    ratio = f"{row.ours / row.baseline:.3g}" if row.baseline else ""
    met = {True: "yes", False: "**no**", None: ""}[None if row.met is None else bool(row.met)]
    cells = [row.what, figure(row.ours), row.baseline_name, figure(row.baseline), ratio, row.goal]
    return "| " + " | ".join([*cells, met]) + " |"
