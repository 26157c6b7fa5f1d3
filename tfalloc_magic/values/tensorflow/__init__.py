"""Carrying TensorFlow objects. Nothing here is used where TensorFlow is not loaded."""
