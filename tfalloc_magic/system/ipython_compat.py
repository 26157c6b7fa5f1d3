"""Holds what the core needs of IPython and ipywidgets that is private or differs by version."""

from collections.abc import Callable
from typing import Any

from IPython.core import completer

from tfalloc_magic.system.private_names import Attribute

VIEW_COUNT = Attribute("ipywidgets.Widget", "_view_count")
"""How often the browser shows a widget. It counts only once this is set to a number."""

Offers = Callable[[str], tuple[str, list[str]]]
"""Takes the line up to the cursor. Returns the part at its end to replace, and what could."""


def add_matcher(shell: Any, offers: Offers) -> Callable[[], None]:
    """Adds a source of completions, and returns the function that removes that source."""

    def before_8_6(word: str) -> list[str]:
        fragment, texts = offers(shell.Completer.text_until_cursor)
        return [word.removesuffix(fragment) + text for text in texts]

    def since_8_6(context: Any) -> Any:
        fragment, texts = offers(context.text_until_cursor)
        return {
            "completions": [completer.SimpleCompletion(text, type="param") for text in texts],
            "matched_fragment": fragment,
            "suppress": bool(texts),  # Otherwise paths and variables are IPython's to complete.
        }

    matcher: Any = before_8_6
    if hasattr(completer, "context_matcher"):
        name = f"{offers.__module__}.{offers.__name__}"  # IPython keeps one result for each name.
        matcher = completer.context_matcher(identifier=name)(since_8_6)
    shell.Completer.custom_matchers.append(matcher)
    return lambda: shell.Completer.custom_matchers.remove(matcher)
