"""Makes the devices that TensorFlow creates keep to this process's plan.

TensorFlow creates a GPU's allocator once, from the first ConfigProto that reaches it: the eager
context's, a Session's, a Server's, or the empty one of ``list_local_devices`` (which is behind
``tf.test.gpu_device_name``). Each passes through `Devices.start`. Nothing is set through
``tf.config``, so the user's own calls to it meet no configuration of ours to conflict with.
"""

import copy
import os
import sys
import threading
from collections.abc import Sequence
from typing import Any

from tfalloc_magic.gpus.pools import free_memory
from tfalloc_magic.shares import environment
from tfalloc_magic.shares.frameworks import Block, Framework
from tfalloc_magic.shares.memory.tensorflow import _compat, gpu_options, tensors
from tfalloc_magic.shares.memory.tensorflow.log_level import drop_histograms
from tfalloc_magic.shares.memory.tensorflow.pool import (
    NoPool,
    Pools,
    choose_pools,
    is_users_allocator,
)
from tfalloc_magic.shares.plan import Plan
from tfalloc_magic.shares.process import this_process
from tfalloc_magic.system.imports import is_imported
from tfalloc_magic.system.notices import say_once
from tfalloc_magic.system.private_names import Attribute, optional
from tfalloc_magic.system.units import MIB

_NO_LIMIT = 1 << 60


def tell(*notices: str | None) -> None:
    """Prints those of the notices that the user has not seen."""
    for notice in filter(None, notices):
        say_once(notice)


def physical_gpus() -> Any:
    """Returns TensorFlow's list of GPUs, which it makes now if it has not yet."""
    return sys.modules["tensorflow"].config.list_physical_devices("GPU")


def _read_context(attribute: Attribute) -> Any:
    """Returns an attribute of the eager context, or None if there is none to read."""
    if is_imported(_compat.EAGER):
        with optional("a share that is set after TensorFlow's first use may not hold"):
            context = _compat.CONTEXT_IF_MADE()()
            return context and attribute(context)
    return None


def _uses_gpu(config: Any) -> bool:
    return bool(config.device_count.get("GPU", 1))


def _positions(plan: Plan) -> Sequence[int]:
    """Returns TensorFlow's number for each of the plan's GPUs."""
    positions = this_process.hold.positions
    return range(len(plan.grants)) if positions is None else positions


class Devices(Framework):
    """TensorFlow's devices in this process. With no plan and no ``threads``, it changes nothing."""

    name = "TensorFlow"

    def __init__(self) -> None:
        self._made_from: Any = None
        """The ConfigProto that the GPU devices were made from, under a plan."""
        self._part: Plan | None = None
        """What the other frameworks and programs have left of the plan, while it starts."""
        self._pools: Pools | None = None
        """None if it has its usual allocator."""
        self.limit = self._own_limit = _NO_LIMIT
        """The bytes that its tensors may take; and the most that the user's code has allowed."""
        self._names: list[str] = []
        self._lock = threading.RLock()

    def has_listed(self) -> bool:
        """Returns whether TensorFlow has listed its devices."""
        return _read_context(_compat.PHYSICAL_DEVICES) is not None

    def has_started(self) -> bool:
        """Returns whether the eager context, or a Session or the like, has made the devices."""
        return self._made_from is not None or bool(_read_context(_compat.INITIALIZED))

    def is_on_gpu(self) -> bool:
        """Returns whether it has made its GPU devices, under a plan."""
        return self._made_from is not None

    def held(self, position: int) -> int:
        if self._pools:
            return self._pools.held if position == self._pools.device else 0
        # The usual allocator tells no more than the peak of its tensors.
        numbers = self._made_from.gpu_options.visible_device_list.split(",")
        if str(position) not in numbers or not _read_context(_compat.INITIALIZED):
            return 0
        return tensors.memory_info(f"GPU:{numbers.index(str(position))}")["peak"]

    def live(self) -> int:
        if not self._names and _read_context(_compat.INITIALIZED):
            gpus = sys.modules["tensorflow"].config.list_logical_devices("GPU")
            self._names = [gpu.name for gpu in gpus if gpu.name.startswith("/device:")]
        if not self._names and self._pools:  # Only a Session has started it.
            return self._pools.live
        return sum(tensors.memory_info(name)["current"] for name in self._names)

    def blocks(self, value: Any, is_suspended: bool) -> list[Block]:
        return tensors.blocks(value, is_suspended)

    def can_trim(self) -> bool:
        return bool(self._pools and self._pools.is_taken)

    def trim(self, position: int) -> None:
        if self._pools and position == self._pools.device:
            self._pools.trim()

    def can_resize(self) -> bool:
        if self._pools and self._pools.is_taken:
            with optional("TensorFlow's share is fixed"):
                self._pools.check_can_change()
                return True
        return False

    def adjust(self, part: Plan, is_urgent: bool) -> None:
        if self._pools and self.can_resize():
            self.limit = self._limit_in(part)
            self._pools.follow(self.limit, slack=0 if is_urgent else self.limit // 32)
            if not part.share:  # Other processes then decide how much room a step has.
                self.limit = min(self.limit, self._pools.held + free_memory(self._pools.device))

    def reclaim_earlier_pools(self) -> None:
        """Makes room of what has been freed in earlier pools, within a cell."""
        plan = this_process.plan
        with this_process.budget.lock:
            if self._pools and plan and plan.share and self.can_resize():
                self._pools.follow(self.limit, slack=self.limit // 32)

    def _limit_in(self, part: Plan) -> int:
        """Returns the most that tensors may take on all GPUs, under a part of the share."""
        limits = [(part.limit_mib(grant) or 0) * MIB or grant.total or 0 for grant in part.grants]
        return min(sum(limits) or _NO_LIMIT, self._own_limit)

    def site_folder(self) -> str | None:
        tensorflow = sys.modules.get("tensorflow")
        file = tensorflow and os.path.realpath(tensorflow.__file__ or "")
        return os.path.dirname(os.path.dirname(file)) if file else None

    def warnings(self) -> list[str | None]:
        plan = this_process.plan
        return [gpu_options.allocator_warning(plan), self.missing_gpu_warning()] if plan else []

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
        if self._pools:
            choose_pools(config, plan)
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
        self._part = this_process.budget.start(self, listed > 0 and _uses_gpu(config))
        total = max((g.total or 0 for g in self._part.grants), default=0) if self._part else 0
        self._own_limit = gpu_options.own_limit(config, total) or _NO_LIMIT
        tell(*self.shape(config))
        part, self._part = self._part, None
        # A spare worker has listed its devices before the cell could assign to the mask.
        tell(this_process.hold.ignored_mask_notice(), self.missing_gpu_warning())
        if (plan := this_process.plan) and listed and _uses_gpu(config):
            tell(gpu_options.allocator_warning(plan, config))
            self.limit = self._limit_in(part or plan)
            if this_process.trims() and plan.on_gpu and not is_users_allocator(config):
                self._use_pools(plan, config, listed)
            environment.set_variables({environment.GROWTH: str(plan.growth).lower()})
            self._made_from = copy.deepcopy(config)
            self._made_from.device_count["GPU"] = config.device_count.get("GPU", listed)

    def _use_pools(self, plan: Plan, config: Any, listed: int) -> None:
        """Has the config choose pools if their limit will hold, and otherwise says why not."""
        words = config.gpu_options.visible_device_list.split(",")
        numbers = [int(word) for word in words if word.strip().isdigit()] or list(range(listed))
        try:
            self._pools = Pools(plan, config, numbers, self.limit)
        except NoPool as reason:
            fixed = "the share is fixed, and " * bool(plan.share)
            say_once(f"In this process {fixed}TensorFlow gives no memory back, since {reason}.")
            return
        choose_pools(config, plan)
        if this_process.loglevel != "info":
            drop_histograms()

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
