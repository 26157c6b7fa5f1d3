"""Runs as a process that passes a native log on, without the messages that match a pattern."""

import os
import re
import sys

_START = re.compile(rb"(?:[-0-9]+ [:.0-9]+ )?([IWEF])[0-9]* |WARNING: All log")
"""The start of a message, with its level. A message may go on over several lines."""


def main(pattern: str) -> None:
    """Copies standard input to standard error. A fatal message always passes."""
    if os.fork():  # So that the filter is no child for which the user's code might wait.
        os._exit(0)
    shows = True
    for line in sys.stdin.buffer:
        if start := _START.match(line):
            shows = start[1] == b"F" or not re.search(pattern.encode(), line)
        if shows:
            os.write(2, line)
