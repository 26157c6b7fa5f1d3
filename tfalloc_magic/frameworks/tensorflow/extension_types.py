"""Transfers the `Spec` of a notebook's ExtensionType as the class that TensorFlow makes for it.

TensorFlow makes that class along with the type, and registers it for SavedModels. A second one
would have the same members, but could not be saved.
"""

import sys
from typing import Any

from tfalloc_magic.transfer.records import Reduction
from tfalloc_magic.transfer.reducers import definitions


def use_own_spec(cls: type, reduction: Reduction) -> Reduction:
    """Makes the reduction of such a class find it. That of any other class stays as it is."""
    owner = vars(cls).get("value_type")
    if not isinstance(owner, type) or vars(owner).get("Spec") is not cls:
        return reduction
    tf = sys.modules.get("tensorflow")
    if not (tf and issubclass(owner, tf.experimental.ExtensionType)):
        return reduction
    class_id = reduction.args[0]
    return reduction._replace(make=_spec_of, args=(owner, class_id))


def _spec_of(owner: Any, class_id: str) -> type:
    return definitions.register(owner.Spec, class_id)
