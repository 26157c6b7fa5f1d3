"""Takes from this interpreter what macOS or Windows lacks. Nothing here runs on those systems.

Only code in tfalloc_magic sees the change. The standard library and psutil have their own code for
those systems, which could not run here.
"""

import builtins
import os
import select
import signal
import socket
import sys
import types

_MACOS = {
    os: "sched_getaffinity sched_setaffinity memfd_create pidfd_open posix_fallocate pipe2 eventfd",
    signal: "pidfd_send_signal SIGRTMIN SIGPWR",
    select: "epoll",
    socket: "SO_PEERCRED MSG_CMSG_CLOEXEC",
}
_WINDOWS = {
    os: "fork register_at_fork getuid geteuid uname killpg setpgid getpgid getpriority statvfs "
    "sysconf pread sendfile O_NONBLOCK O_NOFOLLOW O_CLOEXEC RTLD_NOLOAD WNOHANG",
    signal: "SIGKILL SIGHUP SIGURG SIGUSR1 SIGUSR2 SIGCHLD SIGALRM SIGPIPE SIGXFSZ alarm",
    select: "poll",
    socket: "AF_UNIX SCM_RIGHTS",
}
_NOT_ON_WINDOWS = ("fcntl", "grp", "pty", "pwd", "resource", "termios")


class _Without(types.ModuleType):
    """A module as the package sees it."""

    def __init__(self, module, missing):
        super().__init__(module.__name__)
        self._module, self._missing = module, missing

    def __getattr__(self, name):
        if name in self._missing:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return getattr(self._module, name)

    def __dir__(self):
        return set(dir(self._module)) - set(self._missing)


def _is_ours(variables):
    return (variables or {}).get("__name__", "").startswith("tfalloc_magic")


def _hide_proc(event, arguments):
    path = arguments[0] if event in ("open", "os.listdir", "os.scandir") else None
    if str(path).startswith("/proc") and _is_ours(sys._getframe(1).f_globals):
        raise FileNotFoundError(2, "No such file or directory", path)


def emulate(system):
    """Makes the package's later imports see "macos" or "windows"."""
    tables = [_MACOS, _WINDOWS] if system == "windows" else [_MACOS]
    views = {
        module.__name__: _Without(module, " ".join(table[module] for table in tables).split())
        for module in _MACOS
    }
    views["sys"] = _Without(sys, ())
    views["sys"].platform = "win32" if system == "windows" else "darwin"
    views["os"].name = "nt" if system == "windows" else "posix"
    real_import = builtins.__import__

    def import_(name, variables=None, *rest, **options):
        if _is_ours(variables):
            if system == "windows" and name in _NOT_ON_WINDOWS:
                raise ModuleNotFoundError(f"No module named {name!r}")
            if name in views:
                return views[name]
        return real_import(name, variables, *rest, **options)

    builtins.__import__ = import_
    sys.addaudithook(_hide_proc)


def environment_for(system, folder):
    """Returns variables under which every Python process emulates the system."""
    from tests.support.kernels import WITHOUT_TENSORFLOW

    (folder / "sitecustomize.py").write_text(
        f"from tests.notebook.emulation import emulate\nemulate({system!r})"
    )
    return {"PYTHONPATH": f"{folder}{os.pathsep}{WITHOUT_TENSORFLOW['PYTHONPATH']}"}
