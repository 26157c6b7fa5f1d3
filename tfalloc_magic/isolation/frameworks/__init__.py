"""What isolation must know about each machine-learning framework: its values and its process state.

lifecycle    lists the frameworks, and installs their patches
preloading   chooses the frameworks for a template, and imports them there without starting them
cupy, jax, torch, tensorflow/
             one `Plugin` each. None of these imports its framework, or NumPy
jax_values, torch_values
             the reducers that do import their framework, loaded for its first value
"""
