"""Holds every private name of TensorFlow and Keras that this package uses.

Importing these modules imports neither library: a name is looked up when it is used. See
`system.private_names` for the declarations, and for what happens when a name has gone.
"""
