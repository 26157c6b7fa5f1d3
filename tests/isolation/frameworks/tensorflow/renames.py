"""Lists the declared private names of TensorFlow and Keras, and makes one look renamed."""

import sys

from tfalloc_magic.isolation.frameworks.tensorflow._compat import keras, runtime
from tfalloc_magic.system import patches
from tfalloc_magic.system.private_names import Attribute, Member


def _declarations_in(value):
    if isinstance(value, Member | Attribute):
        yield value
    elif isinstance(value, tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _declarations_in(item)


DECLARED = {
    f"{constant}:{declaration}": declaration
    for module in (keras, runtime)
    for constant, value in vars(module).items()
    for declaration in _declarations_in(value)
}
"""Each declaration, by the constant that holds it and the name that it stands for."""


def rename(key, log):
    """Points a declaration at nothing, as a new release would, and sends stderr to `log`."""
    from tfalloc_magic.isolation.frameworks.tensorflow import randomness, summaries

    sys.stderr = open(log, "a")  # noqa: SIM115
    patches.uninstall()
    declaration = DECLARED[key]
    if isinstance(declaration, Member):
        declaration.path += "_renamed"
    else:
        declaration.name += "_renamed"
    patches.install(randomness.FEATURE, summaries.FEATURE)
