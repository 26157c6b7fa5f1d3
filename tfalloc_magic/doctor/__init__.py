"""Finds out why TensorFlow does not see the GPU or will not import, and says how to fix it.

`examination` runs the checks of `driver`, `tensorflow` and `jupyter` in order. What needs CUDA or
TensorFlow itself is learnt by `probe`, a script that `probe_runner` starts in a new process.
"""

from tfalloc_magic.doctor.examination import examine, report
from tfalloc_magic.doctor.findings import render

__all__ = ["examine", "render", "report"]
