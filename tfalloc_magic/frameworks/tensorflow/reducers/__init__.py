"""Transfers tensors, variables, tables, writers and Keras objects."""
