"""Parks JAX's arrays. Even one that was on the CPU is unpickled onto the default device."""

from tfalloc_magic.frameworks.gpu_arrays import array_plugin

PLUGIN = array_plugin("jaxlib", "ArrayImpl")
