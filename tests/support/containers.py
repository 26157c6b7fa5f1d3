"""Containers as a hub makes them: pid, network and mount namespaces, and a user of their own."""

import os
import shlex
import shutil
import subprocess
import sys

import psutil

from tests.support.kernels import WITHOUT_TENSORFLOW, Kernel
from tests.support.needs import need

UNSHARE = ["unshare", "--pid", "--net", "--mount", "--mount-proc", "--fork", "--kill-child"]
NVML = "libnvidia-ml.so.1"


def python_under(path, *words):
    """Writes a program that starts this Python under a command such as `unshare`."""
    command = shlex.join(map(str, [*words, "env", "-u", "JPY_PARENT_PID", sys.executable]))
    path.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    path.chmod(0o755)
    return path


class Hub:
    """Makes containers on one simulated machine. Each has the host's NVML mounted into it."""

    def __init__(self, machine, folder):
        works = os.getuid() == 0 and not subprocess.run([*UNSHARE, "true"]).returncode
        need(works, "containers need root, and a system that lets it make namespaces")
        self.machine, self._folder, self._containers = machine, folder, []
        libraries = machine.env["LD_LIBRARY_PATH"].split(":")[0]
        self.library = shutil.copy(f"{libraries}/{NVML}", folder)

    def container(self, user, uid=0):
        """Starts the container of a user of the hub, whose name must be lower-case letters."""
        self._containers.append(Container(self, self._folder / user, user, uid))
        return self._containers[-1]

    def close(self):
        for container in self._containers:
            container.kill()


class Container:
    """`python` starts a process in it, which needs the variables `env`."""

    def __init__(self, hub, folder, user, uid):
        self.folder = folder
        folder.mkdir()
        (folder / NVML).touch()
        mount = shlex.join(["mount", "--bind", "-o", "ro", str(hub.library), str(folder / NVML)])
        # The shell is pid 1, and reaps orphans while it waits for `cat`.
        self._process = subprocess.Popen(
            [*UNSHARE, "sh", "-c", f"{mount} && echo && cat; :"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._process.stdout.readline(), "the container did not start"
        (first,) = psutil.Process(self._process.pid).children()
        words = ["nsenter", f"--target={first.pid}", "--pid", "--net", "--mount"]
        if uid:  # It may open root's files, since the interpreter may be among those.
            words += ["setpriv", f"--reuid={uid}", f"--regid={uid}", "--clear-groups"]
            words += ["--inh-caps=+dac_override", "--ambient-caps=+dac_override"]
        self.python = python_under(folder / "python", *words)
        self.env = {
            **hub.machine.env,
            **WITHOUT_TENSORFLOW,
            "LD_LIBRARY_PATH": f"{folder}:{hub.machine.env['LD_LIBRARY_PATH']}",
            "_TFALLOC_LOCKS": None,
            "GPUSIM_CONTAINER": f"{user}-",
            "JUPYTERHUB_USER": user,
            "XDG_CACHE_HOME": folder,
            "PYTHONDONTWRITEBYTECODE": "1" if uid else None,
        }

    def kernel(self):
        return Kernel(self.folder, env=self.env, python=self.python)

    def kill(self):
        """Ends every process in it."""
        with self._process:
            self._process.kill()
