"""Transfers large graphs of plain objects as one record each, with no Python call per object."""
