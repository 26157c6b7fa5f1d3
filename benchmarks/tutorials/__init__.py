"""Compares ordinary runs of notebooks with isolated ones: `python -m benchmarks.tutorials`."""
