"""Hides a library that is slow to import from a process that has this folder on its path."""

raise ModuleNotFoundError("This test runs WITHOUT_TENSORFLOW.", name="matplotlib")
