"""Finds out why a framework does not see the GPU or will not import, and says how to fix it.

`examination` runs the checks of `driver`, `tensorflow`, `frameworks` and `jupyter` in order. What
needs CUDA or a framework is learnt by a probe, a script that `probe_runner` runs in a new process.
"""

from tfalloc_magic.doctor.examination import examine, report
from tfalloc_magic.doctor.findings import render

__all__ = ["examine", "render", "report"]
