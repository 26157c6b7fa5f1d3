"""Keeps the objects that two processes share in step."""
