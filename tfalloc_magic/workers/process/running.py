"""Holds what the rest of the package needs to know about the user's code in this worker."""

from tfalloc_magic.workers.message_parts import ErrorReport, as_plain_data

function: object = None
"""The function that this worker was started to call."""


def report(error: BaseException, traceback: list[str] | None = None) -> ErrorReport:
    """Describes an error, even one whose `__str__` fails."""
    try:
        text = as_plain_data(str(error))
    except Exception:
        text = ""
    return ErrorReport(type(error).__name__, text, traceback)
