"""Imports TensorFlow and Keras in a template."""

import sys
from contextlib import suppress
from importlib import import_module


def import_tensorflow() -> None:
    """Imports what it can. If that fails, a cell that imports TensorFlow sees the error itself."""
    with suppress(Exception):
        import_module("tensorflow").keras.layers  # noqa: B018  This first use imports Keras.
    for name in ("tensorflow.keras", "tensorflow.compat.v1") if "tensorflow" in sys.modules else ():
        with suppress(Exception):
            import_module(name)
