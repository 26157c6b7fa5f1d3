"""Moves a live process's GPU state to host memory while it is idle, and back."""
