"""Supports TensorFlow and Keras."""
