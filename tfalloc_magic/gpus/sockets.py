"""Carries short names that every user of a container can read, and that vanish with their process.

A name is up while a Linux abstract socket is bound to it, and /proc/net/unix lists all such names.
That needs no daemon and no shared file. This module knows nothing of what the names mean.
"""

import errno
import os
import re
import socket
import weakref

from tfalloc_magic.system import procfs

_MAX_ADDRESS_BYTES = 108

_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def address(name: str) -> str:
    """Returns the address of a name. Tests set the variable to get a registry of their own."""
    # Containers may share a network, and so their sockets, but a pid means nothing next door.
    container = procfs.pid_namespace() % (1 << 20)
    return f"\0tfalloc{container:x}{os.environ.get('_TFALLOC_REGISTRY', '')}/{name}"


def longest_name() -> int:
    """Returns how many bytes a name may have."""
    return _MAX_ADDRESS_BYTES - len(address(""))


def bind(name: str) -> socket.socket | None:
    """Returns a socket with this name, or `None` if another socket has the name."""
    if not hasattr(socket, "AF_UNIX"):  # On Windows the registry stays empty.
        return socket.socket()
    bound = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
    _sockets.add(bound)
    try:
        bound.bind(address(name))
    except OSError as error:
        bound.close()
        if error.errno == errno.EADDRINUSE:
            return None
        # Only Linux has abstract sockets. Elsewhere the registry stays empty, and nobody waits.
    return bound


def names() -> list[str]:
    """Returns every name that is up in this container."""
    try:
        with open("/proc/net/unix", encoding="ascii", errors="replace") as table:
            return re.findall(rf" @{re.escape(address('')[1:])}(\S+)", table.read())
    except OSError:
        return []


def _close_in_child() -> None:
    """Closes a forked child's copies of the sockets, which would keep the parent's names up."""
    for bound in list(_sockets):
        bound.close()


if hasattr(os, "register_at_fork"):  # Windows has no fork.
    os.register_at_fork(after_in_child=_close_in_child)
