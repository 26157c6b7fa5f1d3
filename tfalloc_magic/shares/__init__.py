"""Divides GPUs into shares: plans them, reserves them, and holds this process to its own.

A share is the most memory that a process may take on a GPU. The modules, from the top down:

    reservations   reserves a share for a worker or a command
    budget         divides this process's share between frameworks and programs, under cap=all
    process        `this_process`, the one object that applies settings to this process
    hold           its part that keeps the plan and the reservation
    claims         posts reservations, and queues for them
    machine        reads the GPUs and the reservations of all users
    planner        turns settings and a machine into a `plan` (pure, like `room` and `gpu_choice`)
    frameworks     what a framework must provide in order to be capped
    children       passes a share on to the programs that this process starts
    environment    environment variables; `limits` has the limits of the host

Nothing here imports a framework, and NVML and psutil are imported only when they are needed.
"""
