"""Workers on a Slurm node.

    kernel ── guard ── srun ══ Slurm ══ node agent ── warden ── template ── worker
       └────────── messages on srun's stdio ──┘
       └────────── large buffers in a private, shared folder ──┘

The agent starts the worker exactly as a kernel does, and passes its events on.
"""
