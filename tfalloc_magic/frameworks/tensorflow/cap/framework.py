"""Connects TensorFlow to this process's share, in kernels, scripts, fork servers and workers."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from tfalloc_magic.frameworks import patches
from tfalloc_magic.frameworks.tensorflow._compat import runtime
from tfalloc_magic.frameworks.tensorflow.cap.devices import devices
from tfalloc_magic.frameworks.tensorflow.cap.gpu_options import allocator_warning
from tfalloc_magic.frameworks.tensorflow.cap.hooks import FEATURES
from tfalloc_magic.frameworks.tensorflow.cap.log_level import filtered_native_log, set_loggers
from tfalloc_magic.imports import around_import, is_imported
from tfalloc_magic.notices import say_once
from tfalloc_magic.private_names import MissingName
from tfalloc_magic.settings import Settings
from tfalloc_magic.shares import environment, frameworks
from tfalloc_magic.shares.process import this_process


class _TensorFlow:
    """TensorFlow as a `shares.frameworks.Framework`, which documents the methods."""

    name = devices.name
    is_on_gpu, held, adjust = devices.is_on_gpu, devices.held, devices.adjust
    has_listed = devices.has_listed
    has_started = devices.has_started

    def site_folder(self) -> str | None:
        tensorflow = sys.modules.get("tensorflow")
        file = tensorflow and os.path.realpath(tensorflow.__file__ or "")
        return os.path.dirname(os.path.dirname(file)) if file else None

    def install_cap(self) -> None:
        if "tensorflow" not in sys.modules:
            around_import("tensorflow", "cap", self._quiet_import)
            return
        if this_process.binds_frameworks():
            _patch()
        set_loggers(this_process.loglevel, this_process.loglevel_given)

    def warnings(self) -> list[str | None]:
        plan = this_process.plan
        return [allocator_warning(plan), devices.missing_gpu_warning()] if plan else []

    @contextmanager
    def _quiet_import(self) -> Iterator[None]:
        """Filters the log of the user's own import, and then installs the cap."""
        with filtered_native_log(this_process.loglevel):
            yield
        self.install_cap()


_FRAMEWORK = _TensorFlow()


def _patch() -> None:
    """Installs the features that are not in place. It lists no devices."""
    if is_imported(runtime.EAGER):
        patches.install(*FEATURES)
    elif this_process.plan is None or this_process.plan.on_gpu:  # One notice does for them all.
        say_once(f"{MissingName(runtime.EAGER)}, so the cap and threads may not hold.")


def register() -> None:
    """Makes this process's share bind TensorFlow. Call it before any use of `this_process`."""
    frameworks.registered.add(_FRAMEWORK)


def prepare_fork_server() -> None:
    """Patches and quietens TensorFlow, if it is imported, so that no forked worker has to."""
    if "tensorflow" in sys.modules:
        _patch()
        set_loggers(environment.log_level(Settings()), given=False)


def list_devices_quietly() -> None:
    """Has TensorFlow, if it is imported, list its devices, which takes no GPU memory."""
    if tensorflow := sys.modules.get("tensorflow"):
        with filtered_native_log(environment.log_level(Settings())):
            tensorflow.config.list_physical_devices()
