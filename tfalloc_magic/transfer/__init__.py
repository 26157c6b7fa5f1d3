"""Moves values and process state between a kernel and its workers. It knows no framework."""
