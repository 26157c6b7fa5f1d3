"""Makes the devices that TensorFlow creates keep to this process's plan.

TensorFlow creates a GPU's allocator once, from the first ConfigProto that reaches it: the eager
context's, a Session's, a Server's, or the empty one of ``list_local_devices`` (which is behind
``tf.test.gpu_device_name``). Each passes through `Devices.start`. Nothing is set through
``tf.config``, so the user's own calls to it meet no configuration of ours to conflict with.
"""

import copy
import sys
import threading
from collections.abc import Sequence
from typing import Any

from tfalloc_magic.frameworks.tensorflow._compat import runtime
from tfalloc_magic.frameworks.tensorflow.cap import gpu_options
from tfalloc_magic.imports import is_imported
from tfalloc_magic.notices import say_once
from tfalloc_magic.private_names import Attribute, optional
from tfalloc_magic.shares import environment
from tfalloc_magic.shares.budget import budget
from tfalloc_magic.shares.plan import Plan
from tfalloc_magic.shares.process import this_process


def tell(*notices: str | None) -> None:
    """Prints those of the notices that the user has not seen."""
    for notice in filter(None, notices):
        say_once(notice)


def physical_gpus() -> Any:
    """Returns TensorFlow's list of GPUs, which it makes now if it has not yet."""
    return sys.modules["tensorflow"].config.list_physical_devices("GPU")


def _read_context(attribute: Attribute) -> Any:
    """Returns an attribute of the eager context, or None if there is none to read."""
    if is_imported(runtime.EAGER):
        with optional("a share that is set after TensorFlow's first use may not hold"):
            context = runtime.CONTEXT_IF_MADE()()
            return context and attribute(context)
    return None


def _uses_gpu(config: Any) -> bool:
    return bool(config.device_count.get("GPU", 1))


def _positions(plan: Plan) -> Sequence[int]:
    """Returns TensorFlow's number for each of the plan's GPUs."""
    positions = this_process.hold.positions
    return range(len(plan.grants)) if positions is None else positions


class Devices:
    """TensorFlow's devices in this process. With no plan and no ``threads``, it changes nothing."""

    name = "TensorFlow"

    def __init__(self) -> None:
        self._made_from: Any = None
        """The ConfigProto that the GPU devices were made from, under a plan."""
        self._part: Plan | None = None
        """What the other frameworks and programs have left of the plan, while it starts."""
        self._lock = threading.RLock()

    def has_listed(self) -> bool:
        """Returns whether TensorFlow has listed its devices."""
        return _read_context(runtime.PHYSICAL_DEVICES) is not None

    def has_started(self) -> bool:
        """Returns whether the eager context, or a Session or the like, has made the devices."""
        return self._made_from is not None or bool(_read_context(runtime.INITIALIZED))

    def is_on_gpu(self) -> bool:
        """Returns whether it has made its GPU devices, under a plan."""
        return self._made_from is not None

    def held(self, position: int) -> int:
        """Returns the peak of its tensors on a GPU. Its allocator tells no more than that."""
        numbers = self._made_from.gpu_options.visible_device_list.split(",")
        if str(position) not in numbers or not _read_context(runtime.INITIALIZED):
            return 0
        config = sys.modules["tensorflow"].config.experimental
        return int(config.get_memory_info(f"GPU:{numbers.index(str(position))}")["peak"])

    def adjust(self, part: Plan) -> None:
        """Does nothing, as TensorFlow's limit is fixed when it starts."""

    def shape(self, config: Any) -> list[str]:
        """Changes a ConfigProto in place to keep to the settings. Returns notices for the user."""
        plan, threads = this_process.plan, this_process.applied.threads
        notices = []
        for pool in ("intra_op_parallelism_threads", "inter_op_parallelism_threads"):
            if threads and getattr(config, pool) > threads:
                notices.append(f"threads={threads} bounds the code's own {pool}.")
            if threads and not 0 < getattr(config, pool) <= threads:  # 0 is one for each core.
                setattr(config, pool, threads)
        if plan is None or not _uses_gpu(config):
            return notices
        config.gpu_options.allow_growth = plan.growth  # Or the variable draws a warning.
        if plan.mask is None:  # Every GPU and no cap: the devices are the user's to choose.
            return notices
        if self._made_from is not None:
            gpu_options.copy_devices(self._made_from, config)
            return notices
        listed = len(physical_gpus())
        positions = [position for position in _positions(plan) if position < listed]
        return notices + gpu_options.rewrite(config, self._part or plan, positions)

    def start(self, config: Any) -> None:
        """Shapes a ConfigProto that is about to make devices. The first one fixes the share."""
        with self._lock:
            if self._made_from is None:
                self._start_first(config)
                return
            plan = this_process.plan
            if plan and plan.share and config.gpu_options.per_process_gpu_memory_fraction:
                say_once(
                    "per_process_gpu_memory_fraction has no effect: TensorFlow has started, with "
                    f"{plan.describe(note=False)}"
                )
            self.shape(config)

    def _start_first(self, config: Any) -> None:
        """Has the share reserved for good, shapes the config, and remembers it."""
        listed = len(physical_gpus())
        self._part = budget.start(self, listed > 0 and _uses_gpu(config))
        tell(*self.shape(config))
        self._part = None
        # A spare worker has listed its devices before the cell could assign to the mask.
        tell(this_process.hold.ignored_mask_notice(), self.missing_gpu_warning())
        if (plan := this_process.plan) and listed and _uses_gpu(config):
            tell(gpu_options.allocator_warning(plan, config))
            environment.set_variables({environment.GROWTH: str(plan.growth).lower()})
            self._made_from = copy.deepcopy(config)
            self._made_from.device_count["GPU"] = config.device_count.get("GPU", listed)

    def missing_gpu_warning(self) -> str | None:
        """Returns a warning if TensorFlow has listed fewer GPUs than the plan gives it."""
        plan = this_process.plan
        if not (plan and plan.mask and self.has_listed()):
            return None
        listed = len(physical_gpus())
        if all(position < listed for position in _positions(plan)):
            return None
        sees = f"only {listed} of the GPUs" if listed else "no GPU, so it runs on the CPU"
        return f"TensorFlow sees {sees}. %tfalloc doctor or tfalloc doctor can find out why."


devices = Devices()
