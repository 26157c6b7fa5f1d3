"""Output that stays within bounds: the latest lines in memory (`Tail`) or in a file (`LogFile`)."""

from tfalloc_magic.logs.log_file import LogFile
from tfalloc_magic.logs.tail import Tail

__all__ = ["LogFile", "Tail"]
