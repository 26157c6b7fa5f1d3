"""Runs cells and functions in disposable worker processes. Start reading at protocol.py."""
