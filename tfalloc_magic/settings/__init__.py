"""The settings that the magics, keyword arguments, the command line and the defaults share.

    text -> parser (keys and values) -> readers (typed values) -> Settings -> Settings.words -> text

`schema` lists the settings. A new one needs a row in its `KEYS` and a field in its `Settings`.
"""

from tfalloc_magic.settings.parser import from_arguments, from_keywords, parse
from tfalloc_magic.settings.readers import GpuChoice
from tfalloc_magic.settings.schema import KEYS, Scope, Settings

__all__ = [
    "KEYS",
    "GpuChoice",
    "Scope",
    "Settings",
    "from_arguments",
    "from_keywords",
    "parse",
]
