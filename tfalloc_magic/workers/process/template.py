"""Starts a template below its supervisor."""

import os
import signal
from typing import Any, NoReturn

from tfalloc_magic.workers.process import descendants, supervisor


def main(**options: Any) -> NoReturn:
    """Forks. The parent becomes the supervisor, and the child the template."""
    descendants.become_subreaper()
    supervisor_pid = os.getpid()
    if child := os.fork():
        os.close(options["control"])
        os._exit(supervisor.supervise(options["owner"], child, supervisor.HANGUP_GRACE))
    descendants.signal_on_parent_death(supervisor_pid, signal.SIGTERM)
    descendants.become_subreaper()

    # Imported after the fork, so that the supervisor stays small.
    from tfalloc_magic.workers.message_parts import TemplateOptions
    from tfalloc_magic.workers.process.fork_server import ForkServer

    server = ForkServer(TemplateOptions(**options))
    server.serve()
    server.hang_up()
    descendants.end_children()
    os._exit(0)
