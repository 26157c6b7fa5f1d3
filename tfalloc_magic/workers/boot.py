"""The script that starts every helper process: ``python boot.py ROLE OPTIONS``.

It loads this package from where the script lies, without adding that folder to the path. So the
interpreter may be one where tfalloc_magic is not installed, and sees only its own libraries.
"""

from __future__ import annotations

import importlib
import importlib.util
import json
import os
import sys

OLDEST_PYTHON = (3, 10)


def _load_package() -> None:
    here = os.path.dirname(os.path.realpath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != here]
    start = os.path.join(os.path.dirname(here), "__init__.py")
    spec = importlib.util.spec_from_file_location("tfalloc_magic", start)
    assert spec is not None and spec.loader is not None
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])


def _require(modules: list[str]) -> None:
    import shlex

    if tuple(sys.version_info) < OLDEST_PYTHON:
        sys.exit(
            f"{sys.executable} is Python {sys.version.split()[0]}; workers need 3.10 or later."
        )
    if missing := [name for name in modules if importlib.util.find_spec(name) is None]:
        command = shlex.join([sys.executable, "-m", "pip", "install", *missing])
        sys.exit(f"{sys.executable} lacks {', '.join(missing)}. Install with: {command}")


def main(role: str, options: dict[str, object]) -> None:
    needs = options.get("needs", [])
    assert isinstance(needs, list)
    _require([])
    _load_package()
    _require(needs)
    importlib.import_module(f"tfalloc_magic.workers.{role}").main(options)


if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]))
