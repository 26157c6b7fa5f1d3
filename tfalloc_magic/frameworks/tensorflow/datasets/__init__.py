"""Transfers tf.data Datasets and their iterators."""
