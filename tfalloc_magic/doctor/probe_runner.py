"""Runs a probe in the interpreter under examination, and collects what it says."""

import json
import os
import shlex
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tfalloc_magic.errors import SettingsError
from tfalloc_magic.settings import Settings
from tfalloc_magic.shares import environment

_TIMEOUT = 180.0
_PREFIX = "tfalloc-probe "
"""The start of the probe's own lines, among whatever the libraries print."""


@dataclass
class ProbeResult:
    """What one run of the probe has shown."""

    python: str
    timeout: float
    facts: dict[str, Any]
    """All that it reported. The facts of a step that it did not finish are absent."""
    log: str
    """Its standard error."""
    status: int | None
    """Its exit status, or None if it ran out of time."""

    def pip(self, arguments: str) -> str:
        """Returns the command that runs pip in the examined environment."""
        return f"{shlex.quote(self.python)} -m pip {arguments}"

    def log_ending(self) -> str:
        """Returns the last three lines of the log as one."""
        return " | ".join(line[:300] for line in self.log.strip().splitlines()[-3:]) or "(nothing)"


def run_probe(settings: Settings, script: str = "probe.py", *arguments: str) -> ProbeResult:
    """Runs a probe in the environment that a worker with these settings would have."""
    python = environment.find_python(settings.python) if settings.python else sys.executable
    timeout = settings.timeout or _TIMEOUT
    variables = environment.worker_environment()
    # TensorFlow names the libraries that it cannot load only in its loader's verbose log.
    variables |= {environment.LOG_LEVEL: "0", "TF_CPP_VMODULE": "dso_loader=1"}
    if settings.path:
        folders = [environment.find_site(settings.path), variables.get("PYTHONPATH")]
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    # With -c the working folder comes first on sys.path, as it does in a notebook.
    command = [python, "-c", Path(__file__).with_name(script).read_text(), *arguments]
    try:
        done = subprocess.run(
            command, env=variables, stdin=subprocess.DEVNULL, capture_output=True, timeout=timeout
        )
        stdout, stderr, status = done.stdout, done.stderr, done.returncode
    except subprocess.TimeoutExpired as late:
        stdout, stderr, status = late.stdout or b"", late.stderr or b"", None
    except OSError as error:
        raise SettingsError(f"{python} cannot be run: {error.strerror}.") from None
    facts: dict[str, Any] = {}
    for line in stdout.decode(errors="replace").splitlines():
        if line.startswith(_PREFIX) and line.endswith("}"):  # A crash may cut the last one short.
            facts |= json.loads(line.removeprefix(_PREFIX))
    return ProbeResult(python, timeout, facts, stderr.decode(errors="replace"), status)
