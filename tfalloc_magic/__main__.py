"""Runs the ``tfalloc`` command as ``python -m tfalloc_magic``."""

import sys

from tfalloc_magic.cli import main

if __name__ == "__main__":
    sys.exit(main())
