"""Parks CuPy's arrays, which are always on a GPU."""

from tfalloc_magic.frameworks.gpu_arrays import array_plugin

PLUGIN = array_plugin("cupy", "ndarray")
