"""Gives an idle process's GPU memory to others, and gets it back when the process needs it.

    in the process                                         beside it
    policy         when to suspend                         guardian  the driver's calls, as one
    suspender      how: trim, give up the share, and                 state machine
                   have the guardian checkpoint            threads   which threads wait for the GPU
    turns          queueing, and turns with no share       trial     whether a restore works here
    entry_hook     acts before a framework is entered
    fault_guard    makes a thread wait, and not crash      guardian_link is what the two sides say
    support        why a checkpoint would not be safe
    kernel         the magics, and the process's end

A checkpointed process cannot be trusted to resume itself: most CUDA calls block until the restore,
and one of them may hold the GIL. So the guardian is a process of its own.
"""
