"""Keeps a notebook running on macOS and Windows, where nothing can be capped or isolated.

`magics` and `tasks` have the interface of their namesakes for Linux, and import nothing that needs
Linux. `task_process` is the script of the process that runs one call.
"""
