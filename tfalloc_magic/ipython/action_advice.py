"""Says what to write in place of a word that `%tfalloc` does not know."""

from difflib import get_close_matches

from tfalloc_magic.errors import SettingsError
from tfalloc_magic.ipython.help import ACTIONS
from tfalloc_magic.settings import KEYS, Scope
from tfalloc_magic.settings.schema import find_key, likely_meant

_FREE = (
    "To give back the GPU's memory and lose nothing, write %tfalloc suspend. "
    "To end a kept worker, write %tfalloc release."
)
_RESET = "To forget the settings and end any kept worker, write %tfalloc reset."
_WORDS_BY_ADVICE = {
    "To see the GPUs, their processes and the settings, write %tfalloc status.": (
        "info list ls show ps stat stats state usage who smi nvidia-smi settings config current"
    ),
    "For the live widget, write %tfalloc monitor.": "watch top live widget dashboard",
    _FREE: "free flush empty stop kill close end pause sleep park deallocate dealloc",
    _RESET: "off disable unset undo default defaults restart",
    f"{_RESET} {_FREE}": "clear clean cleanup",
    "To bring a suspended kernel back, write %tfalloc resume.": "wake continue unpause restore",
    "To find out why TensorFlow sees no GPU, write %tfalloc doctor.": "check test debug diagnose",
    "To take a share, give its settings, as in %tfalloc gpu=auto frac=0.5.": (
        "on enable start init set use alloc allocate reserve"
    ),
    "To run every cell in a kept worker, write %tfalloc isolate=all.": "isolated isolation",
}
_ADVICE = {word: advice for advice, words in _WORDS_BY_ADVICE.items() for word in words.split()}


def refuse_unknown(word: str, rest: str) -> None:
    """Raises if a line's first word is meant as an action. The parser deals with any other."""
    # `on` is a setting too, as in `on slurm`. A word before `=` is always meant as one.
    is_setting = find_key(word) and (rest or word != "on")
    if is_setting or rest.startswith(("=", ":")) or not word.replace("-", "_").isidentifier():
        return
    if word in _ADVICE:
        advice = _ADVICE[word]
    elif rest and likely_meant(word):
        return
    elif near := get_close_matches(word[:40], [*ACTIONS, *_ADVICE], 1, 0.75):
        advice = _ADVICE.get(near[0]) or f"Did you mean %tfalloc {near[0]}?"
    elif (setting := likely_meant(word)) and setting.partition("=")[0] in Scope.KERNEL.keys:
        advice = f"Did you mean %tfalloc {KEYS[setting].example if setting in KEYS else setting}?"
    else:
        advice = f"The actions are {', '.join(ACTIONS)}. For the settings, write %tfalloc help."
    raise SettingsError(f"There is no action {word[:40]!r}. {advice}")
