"""Runs in the helper processes: the supervisor, the fork server and the workers."""
