"""Says how each kind of Python object is taken apart and rebuilt."""
