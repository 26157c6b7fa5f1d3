"""Runs in the helper processes: the supervisor, the fork server and the workers."""

called_function: object = None
"""The function that this process was started to call, if it is such a worker."""
