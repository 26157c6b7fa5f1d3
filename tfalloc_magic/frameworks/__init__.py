"""Teaches `shares` and `transfer` about each machine-learning framework."""
