"""Connects the package to IPython: the magics, isolated cells and their output."""
