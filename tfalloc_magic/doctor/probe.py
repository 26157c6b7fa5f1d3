"""Reports on CUDA and a framework from inside the interpreter that the doctor examines.

The argument names the framework's module. The interpreter may not have tfalloc_magic, so this
script imports nothing of ours.

The script prints a JSON line after each step, so that a crash shows how far it got. It lists
devices but starts no context, and so takes no GPU memory.
"""

import ctypes
import importlib
import json
import os
import platform
import sys
import traceback
from importlib import metadata, util
from typing import Any


def tell(**facts: object) -> None:
    """Prints facts on a line of their own, even if a library has left one unfinished."""
    print("\ntfalloc-probe " + json.dumps(facts), flush=True)


def ask_driver() -> None:
    """Reports whether libcuda loads, the version of CUDA that it supports, and cuInit's code."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        tell(libcuda_error=str(error))
        return
    version = ctypes.c_int(0)
    driver.cuDriverGetVersion(ctypes.byref(version))
    tell(driver_cuda=version.value, cu_init=driver.cuInit(0))


def _packages(prefix: str) -> list[str]:
    names = (str(package.metadata["Name"]) for package in metadata.distributions())
    return sorted({name for name in names if name.lower().replace("_", "-").startswith(prefix)})


def _tensorflow(tf: Any) -> None:
    tell(cuda_version=tf.sysconfig.get_build_info().get("cuda_version"))
    tell(cuda_build=bool(tf.test.is_built_with_cuda()), cpu_packages=_packages("tensorflow-cpu"))
    tell(gpus=len(tf.config.list_physical_devices("GPU")))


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


_ASK = {"tensorflow": _tensorflow, "torch": _torch, "jax": _jax, "cupy": _cupy, "keras": _keras}


def main(name: str) -> None:
    """Reports on Python, the driver, a framework's import and its GPUs, in that order."""
    tell(python=platform.python_version())
    specs = map(util.find_spec, _ASK)
    tell(installed=[spec.name for spec in specs if spec and spec.origin])  # A folder has no origin.
    ask_driver()
    step = "import_error"
    try:
        module = importlib.import_module(name)
        tell(version=module.__version__, home=os.path.dirname(module.__file__ or ""))
        step = "gpu_error"
        _ASK[name](module)
    except BaseException as error:
        tell(**{step: " ".join("".join(traceback.format_exception_only(error)).split())[:600]})
        # A failed import leaves no module. If there is one, something else has that name.
        found = sys.modules.get(name) if step == "import_error" else None
        folders = iter(getattr(found, "__path__", []))
        tell(impostor=getattr(found, "__file__", None) or next(folders, None))
        tell(absent=isinstance(error, ModuleNotFoundError) and error.name == name)
    tell(finished=True)


if __name__ == "__main__":
    main(sys.argv[1])
