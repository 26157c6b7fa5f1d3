"""What must happen early in a process for its values to travel."""

from __future__ import annotations

import importlib
import sys

from tfalloc_magic.imports import after_import, is_imported


def _record_datasets() -> None:
    from tfalloc_magic.frameworks.tensorflow.datasets import reducer as datasets

    datasets.record()


def prepare_template() -> None:
    """Imports what each worker would import, and starts recording how datasets are made."""
    for module in ("calls", "link"):
        importlib.import_module(f"tfalloc_magic.transfer.sync.{module}")
    if "tensorflow" in sys.modules:
        importlib.import_module(".tensorflow.reducers.objects", __package__)
    prepare_kernel()


def prepare_spare() -> None:
    """A fork copies each page that it first touches, so a waiting worker touches them now."""
    from tfalloc_magic.transfer.state import process_state

    process_state.capture(for_call=True)


def prepare_kernel() -> None:
    """Has datasets recorded from the moment that this process has TensorFlow."""
    if is_imported("tensorflow"):
        _record_datasets()
    else:
        after_import("tensorflow", "datasets", _record_datasets)


def register() -> None:
    """Tells the transfer layer of the frameworks. Calling it again does nothing."""
