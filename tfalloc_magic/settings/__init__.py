"""The settings that the magics, keyword arguments, the command line and the defaults share.

text -> scanner (keys and values) -> readers (typed values) -> Settings -> writers -> text

`schema` lists the settings, `parser` drives the steps from left to right, and `record` holds the
result. A new setting needs a row in `schema.KEYS` and a field in `record.Settings`.
"""

from tfalloc_magic.settings.parser import defaults, from_arguments, from_keywords, parse
from tfalloc_magic.settings.readers import GpuChoice
from tfalloc_magic.settings.record import Settings
from tfalloc_magic.settings.schema import KEYS, Scope

__all__ = [
    "KEYS",
    "GpuChoice",
    "Scope",
    "Settings",
    "defaults",
    "from_arguments",
    "from_keywords",
    "parse",
]
