"""Runs a notebook's cells in workers, and shows their output."""
