"""Starts disposable workers on this machine, and talks to them. Start reading at protocol.py."""
