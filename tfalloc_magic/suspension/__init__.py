"""Moves a live process's GPU state to host memory while it is idle, and back when it is needed.

    in the process                                        beside it
    policy       when to suspend                          guardian   calls the driver, queues for
    suspender    its state, and talking to the guardian              room, and resumes a process
    fault_guard  makes a thread wait in place of crashing            that has got stuck
    entry_hook   resumes before a framework is entered    threads    tells when that has happened
    support      why it cannot work                       messages   what the two say

A suspended process cannot be trusted to resume itself: most CUDA calls block until the restore, and
one of them may hold the GIL. So the guardian is a process of its own.
"""
