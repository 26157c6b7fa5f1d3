"""Transfers the values and the process state of TensorFlow and Keras.

plugin         the entrance. It imports each of the others only when that one is needed
kinds          which classes are TensorFlow's or Keras's
objects        chooses the reducer for each object
lazy           pending values, which are built on their first use
variables      tensors, variables and lookup tables
keras_objects  layers, models, optimizers and callbacks, on any backend
functions      tf.functions and their traces; `graphs` saves one trace
datasets       Datasets and iterators; `recording` patches tf.data, and `checkpoints` reads its C++
summaries      summary writers
randomness     random generators, and the seeds of single ops
state          seeds, options and name counters
registrations  the notebook's code that is registered with Keras or TensorFlow
retracing      the notice that a model's new trace sees other values
xla_cache      the cache of compiled programs that workers share
_compat/       the private names that all of these rely on
"""
