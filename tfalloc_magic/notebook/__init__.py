"""Connects the package to IPython: the magics, and the live widget."""
