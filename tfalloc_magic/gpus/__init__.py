"""Finds out what the GPUs hold, and for whom.

    sampler        the way in: takes a snapshot, made of the classes of `model`
    hardware       the figures: from `nvml` (through `nvml_proxy` while this process is suspended),
                   and from `cuda` where NVML lacks them
    owners         a name for each pid, from `processes`, `notebooks` and `registry`
    registry       the table that all users' processes share, carried by `sockets`
    reservations   the part of it that reaches every container, carried by `locks`
    room, turns    how much is neither used nor reserved, and who gets that next
    idleness       since when each process has been idle
    families       which processes come under one share, and whether they exceed it

`pools`, `checkpoint` and most of `cuda` stand apart: they call the CUDA driver about one process.
"""
