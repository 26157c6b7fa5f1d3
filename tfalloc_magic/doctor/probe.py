"""Reports on CUDA and TensorFlow from inside the interpreter that the doctor examines.

That interpreter may not have tfalloc_magic, so this script imports nothing of ours.

It prints a JSON line after each step, so that a crash shows how far it got. It lists devices but
starts no context, so it takes no GPU memory.
"""

import ctypes
import json
import os
import platform
import sys
import traceback
from importlib import metadata, util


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


def main() -> None:
    """Reports on Python, the driver, TensorFlow's import and its GPUs, in that order."""
    names = {str(package.metadata["Name"]).lower() for package in metadata.distributions()}
    builds = sorted(names & {"tensorflow", "tensorflow-cpu", "tensorflow_cpu", "tf-nightly"})
    tell(python=platform.python_version(), builds=builds)
    specs = map(util.find_spec, ("torch", "jax", "cupy", "keras"))
    tell(installed=[spec.name for spec in specs if spec and spec.origin])  # A folder has no origin.
    ask_driver()
    try:
        import tensorflow as tf

        build = tf.sysconfig.get_build_info()
    except BaseException as error:
        absent = error.name if isinstance(error, ModuleNotFoundError) else None
        # A failed import leaves no module. If there is one, something else has that name.
        module = sys.modules.get("tensorflow")
        folders = iter(getattr(module, "__path__", []))
        where = getattr(module, "__file__", None) or next(folders, None)
        text = "".join(traceback.format_exception_only(type(error), error)).strip()
        tell(import_error=text, absent=absent, impostor=where)
        return
    tell(
        version=tf.__version__,
        home=os.path.dirname(tf.__file__),
        cuda_build=bool(tf.test.is_built_with_cuda()),
        cuda_version=build.get("cuda_version"),
    )
    tell(gpus=len(tf.config.list_physical_devices("GPU")))


if __name__ == "__main__":
    main()
