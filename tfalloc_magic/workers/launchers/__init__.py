"""Starts a worker, on this machine or on a Slurm node."""
