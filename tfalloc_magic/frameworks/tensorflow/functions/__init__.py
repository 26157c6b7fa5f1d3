"""Transfers tf.functions and what they have traced."""
