"""Holds PyTorch to a share, and transfers its values. Importing this does not import PyTorch."""
