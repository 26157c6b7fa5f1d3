"""Encodes objects as records, and builds them again."""
