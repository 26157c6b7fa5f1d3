"""Showing what a worker does: on streams, in a notebook, and in log files."""
