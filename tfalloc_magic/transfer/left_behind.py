"""Remembers what is known, or suspected, to have stayed in another process.

Both tables are process state. So a notice is given once in a notebook, and not once in each worker.
"""

from tfalloc_magic.notices import say

SETUP_ADVICE = "Put the code in a `%%tfalloc setup` cell, which every worker runs."

reported: dict[str, bool] = {}
"""The notices that have been given."""
suspects: dict[str, str] = {}
"""The calls that may have configured a library in a way that nothing transfers, with its package.

Most are harmless, so they are named only when that library raises an error in a worker.
"""


def report(text: str) -> None:
    """Gives a notice, unless some process of this notebook has."""
    if text not in reported:
        reported[text] = True
        say(text)
