"""Implements `tfalloc status`."""

import io
import json
import os
import socket
import sys
import time
from collections.abc import Iterator

from rich.console import Console, Group
from rich.live import Live

from tfalloc_magic.frameworks.tensorflow.xla_cache import cache_home
from tfalloc_magic.gpus.model import Snapshot
from tfalloc_magic.gpus.sampler import remembering, settled_snapshot, snapshot
from tfalloc_magic.monitor import document, text
from tfalloc_magic.monitor.view_model import View

_WATCH_SECONDS = 1.0


def status(watch: bool, as_json: bool, by_user: bool = False) -> int:
    """Prints the machine once, or each second until Ctrl-C, and returns the exit status.

    Watching redraws a terminal in place. Anything else gets one sample after another, and JSON has
    one line for each.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # A notebook's name may not fit the locale.
    # A file or a pipe gets whole lines, as grep needs.
    console = Console(width=None if sys.stdout.isatty() else 160, highlight=False)
    data = document.by_user if by_user else document.document

    def render(sample: Snapshot) -> Group:
        return text.render_users(View(sample)) if by_user else text.render(View(sample), console)

    try:
        if as_json:
            for sample in _samples(watch):
                print(json.dumps(data(sample), indent=None if watch else 2), flush=True)
        elif watch and console.is_terminal and not console.is_dumb_terminal:
            with Live(console=console, screen=True, auto_refresh=False) as live:
                for sample in _samples(watch):
                    live.update(render(sample), refresh=True)
        else:
            for sample in _samples(watch):
                with console.capture() as capture:
                    console.print(render(sample))
                # Rich pads each line to the console's width.
                lines = [line.rstrip() for line in capture.get().splitlines()]
                print("\n".join(lines), end="\n\n" if watch else "\n", flush=True)
    except BrokenPipeError:  # As in `tfalloc status --watch | head`. Python flushes again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:
        return 0 if watch else 130
    return 0


def _samples(watch: bool) -> Iterator[Snapshot]:
    # Only an earlier look can tell how long a script has been idle. Hosts may share a home folder.
    with remembering(cache_home() / f"idle-{socket.gethostname()}.json"):
        first = settled_snapshot()
    yield first
    while watch:
        time.sleep(_WATCH_SECONDS)
        yield snapshot()
