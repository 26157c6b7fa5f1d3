"""Parks PyTorch's tensors that are on a GPU. Its other objects need no special care."""

import sys
from typing import Any

from tfalloc_magic.frameworks.gpu_arrays import reduce_gpu_array
from tfalloc_magic.transfer.plugins import Plugin
from tfalloc_magic.transfer.records import Reduction, package_of


def _reduce(obj: Any) -> Reduction | None:
    on_gpu = isinstance(obj, sys.modules["torch"].Tensor) and obj.is_cuda
    return reduce_gpu_array(obj) if on_gpu else None


PLUGIN = Plugin(lambda cls: package_of(cls.__module__) == "torch", _reduce)
