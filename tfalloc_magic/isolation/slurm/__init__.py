"""Runs workers on a Slurm node.

    kernel ── supervisor ── srun ══ Slurm ══ agent ── supervisor ── template ── worker
       ├────── messages on srun's stdio ───────┤
       └── large buffers in a shared folder ───┘

The agent starts the worker exactly as a kernel does, and passes its events on.
"""
