"""Run by the doctor in the interpreter under examination, which may have nothing of ours.

It prints a JSON line after each step, so that a crash shows how far it got. It lists devices but
starts no context, so it takes no GPU memory.
"""

import ctypes
import json
import os
import platform
import sys
import traceback
from importlib import metadata


def tell(**facts: object) -> None:
    print("\ntfalloc-probe " + json.dumps(facts), flush=True)


def ask_driver() -> None:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        tell(libcuda_error=str(error))
        return
    version = ctypes.c_int(0)
    driver.cuDriverGetVersion(ctypes.byref(version))
    tell(driver_cuda=version.value, cu_init=driver.cuInit(0))


def main() -> None:
    names = {str(package.metadata["Name"]).lower() for package in metadata.distributions()}
    builds = sorted(names & {"tensorflow", "tensorflow-cpu", "tensorflow_cpu", "tf-nightly"})
    tell(python=platform.python_version(), builds=builds)
    ask_driver()
    try:
        import tensorflow as tf

        build = tf.sysconfig.get_build_info()
    except BaseException as error:
        absent = error.name if isinstance(error, ModuleNotFoundError) else None
        module = sys.modules.get("tensorflow")
        where = getattr(module, "__file__", None) or next(
            iter(getattr(module, "__path__", [])), None
        )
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
