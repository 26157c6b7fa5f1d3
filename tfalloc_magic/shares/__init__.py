"""Divides GPUs into shares: plans them, reserves them, and holds this process to its own.

A share is the most memory that a process may take on a GPU. The modules, from the top down:

    watch          tells a notebook when it exceeds its share
    upkeep         trims an idle kernel, and cleans up after an error; `variables` finds the holders
    memory/        holds each framework to its part of the share
    process        `this_process`, whose `apply` is the one way to change this process's settings
    budget         its part that divides the share between frameworks, and trims them
    programs       its part that passes the share on to programs, and borrows from it in one
    hold           its part that keeps the plan and the reservation
    claims         posts reservations, and queues for them
    machine        reads the GPUs and the reservations of all users
    planner        turns settings and a machine into a `plan` (pure)
    frameworks     what a framework must provide in order to be capped
    environment    environment variables; `limits` has the limits of the host

Nothing here imports a framework, and NVML and psutil are imported only when they are needed.
"""
