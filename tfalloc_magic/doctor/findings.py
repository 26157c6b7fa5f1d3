"""What the doctor has found, and the report that is made of it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    """The result of one check."""

    text: str
    fix: str = ""
    """What to do about it. Empty if all is well."""

    def __str__(self) -> str:
        return f"PROBLEM  {self.text}\n    fix: {self.fix}" if self.fix else f"ok       {self.text}"


def render(findings: list[Finding]) -> str:
    """Returns the report: each finding, and then the number of problems."""
    count = sum(bool(finding.fix) for finding in findings)
    summary = f"{count or 'No'} problem{'' if count == 1 else 's'} found."
    return "\n".join([*map(str, findings), summary])
