"""What `?` and Tab offer for the magics, and the help for a magic that is mistyped or misplaced.

The texts are made from the table of settings and from `ACTIONS`.
"""

import re
from collections.abc import Callable
from difflib import get_close_matches
from functools import partial
from typing import Any

from tfalloc_magic.errors import SettingsError
from tfalloc_magic.settings import KEYS, Scope
from tfalloc_magic.settings.schema import find_key, likely_meant

ACTIONS = {
    "status": "Show the GPUs, their processes and the settings. --by-user: what each user holds.",
    "monitor": "Show the live widget. monitor off stops it.",
    "vars": "List the variables that hold GPU memory, and account for the rest.",
    "trim": "Give cached GPU memory back now, and say what is left.",
    "release": "End a kept worker now, and park its values. --dry-run only says what would end.",
    "suspend": "Free the GPU now, and keep the state of this kernel or its worker in host memory.",
    "resume": "Bring a suspended state back now. Code that needs the GPU does that by itself.",
    "reset": "Forget the settings and the set-up cells.",
    "doctor": "Find out why TensorFlow does not import or sees no GPU.",
}
"""The words that `%tfalloc` takes in place of settings, with their help."""
_ACTIONS_HELP = "\n".join(f"  {name:<9} {text}" for name, text in ACTIONS.items())

TFALLOC = f"""Choose the GPU and the share of this kernel, and the defaults of its isolated cells.

  %tfalloc gpu=1 frac=0.5    before TensorFlow's first operation
  %tfalloc                   the GPUs, their processes and the settings in force
  %%tfalloc setup            run this cell here, and again at the start of every later worker

Actions, as in %tfalloc monitor:

{_ACTIONS_HELP}

Settings:

{Scope.KERNEL.describe()}
"""

TF_ISOLATED = f"""Run the cell in a disposable worker, which gives the GPU back when the cell ends.

  %%tf_isolated mem=8GB timeout=30m
  history = model.fit(x, y)

What the cell reads goes in, and what it binds or changes comes back. Interrupt once to stop the
cell and keep its work, and twice to kill it. Settings that are not given come from %tfalloc:

{Scope.CELL.describe()}
"""


def complete(line: str) -> tuple[str, list[str]]:
    """Returns the word begun, and the actions, missing settings or values that could finish it."""
    typed = re.fullmatch(r"\s*(%%?tfalloc|%%tf_isolated)((?:\s+\S+)*?)\s+(\S*)", line)
    if not typed:
        return "", []
    magic, earlier, word = typed.groups()
    if magic == "%%tfalloc":
        return word, ["setup"] if "setup".startswith(word) and not earlier else []
    name, equals, value = word.partition("=")
    if equals:
        offers, word = list(KEYS[name].offers if name in KEYS else ()), value
    else:
        scope = Scope.KERNEL if magic == "%tfalloc" else Scope.CELL
        offers = [name if name == "keep" else f"{name}=" for name in scope.keys]
        offers = [offer for offer in offers if not re.search(rf"\s{offer}", earlier)]
        offers += ACTIONS if magic == "%tfalloc" and not earlier else []
    return word, [offer for offer in offers if offer.startswith(word)]


_ALL_ACTIONS = f"""The actions are:

{_ACTIONS_HELP}

To take a share, write %tfalloc gpu=auto frac=0.5. For all settings, write %tfalloc help."""


def find_action(line: str) -> tuple[str | None, str]:
    """Returns the action that a `%tfalloc` line names, or None for settings, and what follows."""
    word, _, rest = line.partition("#")[0].strip().partition(" ")
    word, rest = word.lower().lstrip("-"), rest.strip()
    action = {"": "status", "h": "help"}.get(word, word)
    if action in ("setup", "set-up"):
        raise SettingsError("A set-up cell begins with `%%tfalloc setup`: two percent signs.")
    if action in (*ACTIONS, "help") and not (action in KEYS and rest):  # Unlike `suspend 2m`.
        return action, rest
    _refuse_unknown(word, rest)
    return None, rest


def _refuse_unknown(word: str, rest: str) -> None:
    """Raises if a line's first word is meant as an action. The parser deals with any other."""
    # `on` is a setting too, as in `on slurm`. A word before `=` is always meant as one.
    is_setting = find_key(word) and (rest or word != "on")
    if is_setting or rest.startswith(("=", ":")) or not word.replace("-", "_").isidentifier():
        return
    if rest and likely_meant(word):
        return
    # A lone word may be any English verb, so only a very near spelling counts.
    settings = [s for s in likely_meant(word, 0.75) if s.partition("=")[0] in Scope.KERNEL.keys]
    near = get_close_matches(word[:40], ACTIONS, 1, 0.8)
    near += [KEYS[name].example if name in KEYS else name for name in settings]
    advice = f"Did you mean %tfalloc {near[0]}?" if near else _ALL_ACTIONS
    raise SettingsError(f"There is no action {word[:40]!r}. {advice}")


HEADING = re.compile(r"%%(tf_isolated|tfalloc)(\s|$)")
"""The line that makes a cell one of ours."""


def _lift_heading(lines: list[str]) -> list[str]:
    """Moves our cell magic above the comments that precede it, since IPython needs it first."""
    at = next((n for n, line in enumerate(lines) if line.strip()[:1] not in ("", "#")), 0)
    if not (at and HEADING.match(lines[at])):
        return lines
    # The comments keep the lines' numbers, but another cell magic must come first too.
    has_magic = "".join(lines[at + 1 :]).lstrip().startswith("%%")
    return [lines[at].rstrip("\n") + "\n", *([] if has_magic else lines[:at]), *lines[at + 1 :]]


def _refuse_below_code(magic: str, line: str) -> None:
    raise SettingsError(f"%{magic} must begin its cell. Move the code above it to another cell.")


def guard_headings(shell: Any) -> Callable[[], None]:
    """Lets comments stand above our cell magics, and says why code cannot. Returns the undoing."""
    shell.input_transformers_cleanup.append(_lift_heading)
    # IPython takes a cell magic below code for a line magic whose name begins with a percent sign.
    line_magics, names = shell.magics_manager.magics["line"], ("%tf_isolated", "%tfalloc")
    line_magics.update({name: partial(_refuse_below_code, name) for name in names})

    def undo() -> None:
        shell.input_transformers_cleanup.remove(_lift_heading)
        for name in names:
            del line_magics[name]

    return undo
