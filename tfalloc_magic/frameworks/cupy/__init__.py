"""Holds CuPy to a share, and transfers its arrays. Importing this does not import CuPy."""
