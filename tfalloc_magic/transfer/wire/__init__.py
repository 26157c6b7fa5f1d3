"""Moves bytes between processes, with large buffers in shared memory."""
