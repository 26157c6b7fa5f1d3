"""``tfalloc run``: runs a script or another command within a share.

launch   claims the share and starts the command
script   applies the share inside a Python command, where startup/sitecustomize.py calls it
"""

from tfalloc_magic.run.launch import run

__all__ = ["run"]
