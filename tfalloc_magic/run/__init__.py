"""``tfalloc run``: runs a script or another command within a share.

launch   claims the share and starts the command
command  works out what to execute
watch    stays beside the command, if there is a log or a timeout
script   applies the share inside a Python command, where startup/sitecustomize.py calls it
"""

from tfalloc_magic.run.launch import run

__all__ = ["run"]
