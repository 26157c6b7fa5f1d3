"""Transfers the process state of TensorFlow and Keras."""
