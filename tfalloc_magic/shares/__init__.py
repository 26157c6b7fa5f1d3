"""Divides GPUs into shares: plans them, reserves them, and holds this process to its own."""
