"""Starts every helper process, as the script `python boot.py MODULE OPTIONS NEEDS...`.

It loads this package from where the script lies, without adding that folder to the path. So the
interpreter may be one where tfalloc_magic is not installed, and sees only its own libraries.
"""

from __future__ import annotations  # An older Python must get as far as the message below.

import importlib.util
import json
import os
import shlex
import sys
from collections.abc import Mapping, Sequence

_OLDEST_PYTHON = (3, 10)


def boot_command(
    python: str, module: str, options: Mapping[str, object], needs: Sequence[str] = ()
) -> list[str]:
    """Returns the command that calls `main(**options)` in a module of this package."""
    return [python, __file__, module, json.dumps(options), *needs]


def _load_package() -> None:
    here = os.path.dirname(os.path.realpath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != here]
    start = os.path.join(here, "__init__.py")
    spec = importlib.util.spec_from_file_location("tfalloc_magic", start)
    assert spec is not None and spec.loader is not None
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])


def _main(module: str, options: str, *needs: str) -> None:
    if sys.version_info[:2] < _OLDEST_PYTHON:
        sys.exit(
            f"{sys.executable} is Python {sys.version.split()[0]}; workers need 3.10 or later."
        )
    _load_package()
    if missing := [name for name in needs if importlib.util.find_spec(name) is None]:
        command = shlex.join([sys.executable, "-m", "pip", "install", *missing])
        sys.exit(f"{sys.executable} lacks {', '.join(missing)}. Install with: {command}")
    importlib.import_module(f"tfalloc_magic.{module}").main(**json.loads(options))


if __name__ == "__main__":
    _main(*sys.argv[1:])
