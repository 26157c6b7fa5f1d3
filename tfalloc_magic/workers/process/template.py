"""Starts a template below its supervisor."""

import os
import signal
import sys
from typing import Any, NoReturn

from tfalloc_magic.boot import boot_command
from tfalloc_magic.workers.process import descendants, supervisor

_START_AGAIN = 75
"""The status of a template that a failed import has spoilt."""
_FRAMEWORKS = ("tensorflow", "torch", "jax", "cupy")


def main(**options: Any) -> NoReturn:
    """Forks. The parent becomes the supervisor, and the child the template."""
    descendants.become_subreaper()
    supervisor_pid = os.getpid()
    if child := os.fork():
        _supervise(child, options)
    descendants.signal_on_parent_death(supervisor_pid, signal.SIGTERM)
    descendants.become_subreaper()

    # Imported after the fork, so that the supervisor stays small.
    from tfalloc_magic.workers.message_parts import TemplateOptions
    from tfalloc_magic.workers.process.fork_server import ForkServer

    server = ForkServer(TemplateOptions(**options))
    if options["imports_frameworks"] and _has_half_a_framework():
        os._exit(_START_AGAIN)
    server.serve()
    server.hang_up()
    descendants.end_children()
    os._exit(0)


def _supervise(template: int, options: dict[str, Any]) -> NoReturn:
    """Waits for the template, and may start another. Requests wait on the control channel."""
    status = supervisor.supervise(options["owner"], template, supervisor.HANGUP_GRACE)
    if status == _START_AGAIN and options["imports_frameworks"]:
        bare = {**options, "imports_frameworks": False}
        os.execv(sys.executable, boot_command(sys.executable, "workers.process.template", bare))
    os._exit(status)


def _has_half_a_framework() -> bool:
    """Returns whether a framework's import has failed after it had loaded some of its modules.

    Native code cannot be loaded twice: a second import would abort, or fail with another error. A
    worker of a template that imports no framework gets the real error, as an ordinary kernel does.
    """
    packages = {name.partition(".")[0] for name in sys.modules}
    return any(name in packages and name not in sys.modules for name in _FRAMEWORKS)
