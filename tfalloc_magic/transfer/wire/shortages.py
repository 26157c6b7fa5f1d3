"""Recognises the errors that mean that a process has run short of something."""

import errno

_BY_NUMBER = {
    errno.ENOMEM: "is short of memory (ulimit -v)",
    errno.EFBIG: "may not write so large a file (ulimit -f)",
    errno.EMFILE: "has too many open files (ulimit -n)",
    errno.ENFILE: "is on a machine with too many open files",
    errno.ENOSPC: "has no space left for a temporary file",
    errno.EDQUOT: "has no space left for a temporary file",
}


def shortage(error: BaseException | None) -> str | None:
    """Returns the rest of a sentence about the process, if the error or its cause is a shortage."""
    if isinstance(error, MemoryError):
        return _BY_NUMBER[errno.ENOMEM]
    if isinstance(error, OSError):
        return _BY_NUMBER.get(error.errno or 0)
    return shortage(error.__cause__) if error else None
