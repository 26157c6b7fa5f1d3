"""Finds the work that cells have left running in this process, and tells it from housekeeping.

A thread, asyncio task or process that the user's code started is work for as long as it lives,
whatever it waits for. One that a library started is a *helper*. A helper is work only while it runs
the user's code, has a pool's task to do, or uses the CPU.

The package needs only the standard library, since a worker may run in any environment.
"""

from tfalloc_magic.activity.origins import watch
from tfalloc_magic.activity.threads import TASK_THREAD
from tfalloc_magic.activity.work import any_side_work, unfinished_work

__all__ = ["TASK_THREAD", "any_side_work", "unfinished_work", "watch"]
