"""Finds out why a framework does not see the GPU or will not import, and says how to fix it.

`examination` has the checks. What needs CUDA or a framework is learnt by `probe`, a script that
runs in a new process.
"""

from tfalloc_magic.doctor.examination import examine, render, report

__all__ = ["examine", "render", "report"]
