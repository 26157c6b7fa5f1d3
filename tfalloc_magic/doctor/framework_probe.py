"""Reports on PyTorch, JAX, CuPy or Keras from inside the interpreter that the doctor examines.

Like probe.py, it imports nothing of ours, and takes no GPU memory. Its argument names the module.
"""

import importlib
import json
import os
import sys
import traceback
from importlib import metadata
from typing import Any


def tell(**facts: object) -> None:
    """Prints facts on a line of their own, even if a library has left one unfinished."""
    print("\ntfalloc-probe " + json.dumps(facts), flush=True)


def _packages(prefix: str) -> list[str]:
    names = (str(package.metadata["Name"]) for package in metadata.distributions())
    return sorted({name for name in names if name.lower().replace("_", "-").startswith(prefix)})


def _torch(torch: Any) -> None:
    tell(cuda_build=bool(torch.version.cuda), cuda_version=torch.version.cuda)
    tell(gpus=torch.cuda.device_count() if torch.cuda.is_available() else 0)


def _jax(jax: Any) -> None:
    plugins = _packages("jax-cuda")
    major = plugins[0][len("jax-cuda") :][:2] if plugins else None
    tell(cuda_build=bool(plugins), cuda_version=major)
    # `jax.devices()` would take memory. This first step of it checks the plugin's libraries.
    bridge = importlib.import_module("jax._src.xla_bridge")
    bridge._discover_and_register_pjrt_plugins()
    tell(gpus=None if "cuda" in bridge._backend_factories else 0)


def _cupy(cupy: Any) -> None:
    runtime = cupy.cuda.runtime
    tell(cuda_build=True, builds=_packages("cupy"))
    tell(cuda_version=str(runtime.runtimeGetVersion() // 1000), gpus=runtime.getDeviceCount())


def _keras(keras: Any) -> None:
    tell(backend=keras.backend.backend())


def main(name: str) -> None:
    """Reports on the module's import, and then on its GPUs."""
    step = "import_error"
    try:
        module = importlib.import_module(name)
        tell(version=module.__version__, home=os.path.dirname(module.__file__ or ""))
        step = "gpu_error"
        {"torch": _torch, "jax": _jax, "cupy": _cupy, "keras": _keras}[name](module)
    except BaseException as error:
        tell(**{step: " ".join("".join(traceback.format_exception_only(error)).split())[:600]})
    tell(finished=True)


if __name__ == "__main__":
    main(sys.argv[1])
