"""Finds out what the GPUs hold, and for whom.

`sampler` is the way in. It returns the classes of `model`, with figures from `hardware`, which
joins `nvml` and `cuda_devices`, and names from `owners`, which joins `processes`, `notebooks` and
`registry`. `idleness` adds how long each holder has been idle. `cuda` stands apart: it asks about
this process's own use of CUDA.
"""
