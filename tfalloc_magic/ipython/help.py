"""What `?` and Tab offer for the magics. Both are made from the one table of settings."""

from __future__ import annotations

import re
from typing import Any

from IPython.core.completer import SimpleCompletion, context_matcher

from tfalloc_magic.settings import KEYS

ACTIONS = {
    "monitor": "Show the live widget.",
    "release": "End a kept worker now, and park its values.",
    "reset": "Forget the settings.",
    "doctor": "Find out why TensorFlow does not import or sees no GPU.",
}
FOR_KERNEL = [name for name in KEYS if name not in ("in", "out", "keep")]
FOR_CELLS = [name for name in KEYS if name != "isolate"]


def _table(rows: dict[str, str]) -> str:
    return "\n".join(f"  {name:<9} {text}" for name, text in rows.items())


TFALLOC = f"""Choose the GPU and the share of this kernel, and the defaults of its isolated cells.

  %tfalloc gpu=1 frac=0.5    before TensorFlow's first operation
  %tfalloc                   the GPUs, their processes and the settings in force

Actions, as in %tfalloc monitor:

{_table(ACTIONS)}

Settings:

{_table({name: KEYS[name].help for name in FOR_KERNEL})}
"""

TF_ISOLATED = f"""Run the cell in a disposable worker, which gives the GPU back when the cell ends.

  %%tf_isolated mem=8GB timeout=30m
  history = model.fit(x, y)

What the cell reads goes in, and what it binds or changes comes back. Interrupt once to stop the
cell and keep its work, and twice to kill it. Settings that are not given come from %tfalloc:

{_table({name: KEYS[name].help for name in FOR_CELLS})}
"""


def _complete(context: Any) -> Any:
    typed = re.fullmatch(
        r"\s*(%tfalloc|%%tf_isolated)((?:\s+\S+)*?)\s+(\S*)", context.text_until_cursor
    )
    if not typed:
        return {"completions": []}
    magic, earlier, word = typed.groups()
    key, equals, value = word.partition("=")
    if equals:
        offers = [
            offer for offer in getattr(KEYS.get(key), "values", ()) if offer.startswith(value)
        ]
        word = value
    else:
        names = FOR_KERNEL if magic == "%tfalloc" else FOR_CELLS
        offers = [name if name == "keep" else f"{name}=" for name in names]
        offers = [offer for offer in offers if not re.search(rf"\s{offer}", earlier)]
        offers += ACTIONS if magic == "%tfalloc" and not earlier else []
        offers = [offer for offer in offers if offer.startswith(word)]
    return {
        "completions": [SimpleCompletion(offer, type="param") for offer in offers],
        "matched_fragment": word,
        "suppress": bool(offers),  # Paths and variables are IPython's to complete.
    }


complete = context_matcher(identifier="tfalloc_magic")(_complete)
