"""Starts a template below its supervisor."""

import os
import signal
import sys
from typing import Any, NoReturn

from tfalloc_magic.boot import boot_command
from tfalloc_magic.isolation.workers.process import supervisor
from tfalloc_magic.system.syscalls import signal_on_parent_death

_START_AGAIN = 75
"""The status of a template that an import has spoilt. The next one leaves out the last import."""


def main(**options: Any) -> NoReturn:
    """Forks. The parent becomes the supervisor, and the child the template."""
    supervisor.become_subreaper()
    supervisor_pid = os.getpid()
    if child := os.fork():
        _supervise(child, options)
    signal_on_parent_death(supervisor_pid, signal.SIGTERM)
    supervisor.become_subreaper()

    # Imported after the fork, so that the supervisor stays small.
    from tfalloc_magic.isolation.frameworks.preloading import is_spoilt
    from tfalloc_magic.isolation.workers.process.fork_server import ForkServer
    from tfalloc_magic.isolation.workers.protocol import TemplateOptions

    server = ForkServer(TemplateOptions(**options))
    if options["frameworks"] and is_spoilt():
        os._exit(_START_AGAIN)
    server.serve()
    server.hang_up()
    supervisor.end_children()
    os._exit(0)


def _supervise(template: int, options: dict[str, Any]) -> NoReturn:
    """Waits for the template, and may start another. Requests wait on the control channel."""
    status = supervisor.supervise(options["owner"], template, supervisor.HANGUP_GRACE)
    if status == _START_AGAIN and options["frameworks"]:
        fewer = {**options, "frameworks": options["frameworks"][:-1]}
        os.execv(
            sys.executable,
            boot_command(sys.executable, "isolation.workers.process.template", fewer),
        )
    os._exit(status)
