"""What `?` and Tab offer for the magics. Both are made from the one table of settings."""

import re

from tfalloc_magic.settings import KEYS, Scope

ACTIONS = {
    "status": "The same as %tfalloc alone. --by-user shows what each user holds.",
    "monitor": "Show the live widget.",
    "release": "End a kept worker now, and park its values. --dry-run only says what would end.",
    "suspend": "Move the GPU state of this kernel, or its kept worker, to host memory now.",
    "resume": "Bring it back now. Code that needs the GPU does that by itself.",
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
