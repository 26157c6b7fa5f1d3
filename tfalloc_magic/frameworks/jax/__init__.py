"""Holds JAX to a share, and transfers its values. Importing this does not import JAX."""
