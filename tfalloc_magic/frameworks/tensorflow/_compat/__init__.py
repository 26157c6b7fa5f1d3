"""Holds every private name of TensorFlow and Keras that this package uses."""
