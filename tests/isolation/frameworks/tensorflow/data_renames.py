"""Imitates a TensorFlow that has renamed one private name of tf.data or tf.function."""

import contextlib
from unittest import mock

from tfalloc_magic.isolation.frameworks.tensorflow._compat import graphs
from tfalloc_magic.isolation.frameworks.tensorflow.recording import FEATURES
from tfalloc_magic.system import notices, patches
from tfalloc_magic.system.private_names import Attribute, Member

DECLARED = {
    name: declaration
    for name, declaration in (vars(graphs) | graphs.OPTIONS).items()
    if isinstance(declaration, Member | Attribute)
}
_undo = contextlib.ExitStack()


def rename(name):
    """Points a declaration at nothing, as from the start of the process, in place of the last."""
    _undo.close()
    notices._said.clear()
    declaration = DECLARED[name]
    field = "name" if isinstance(declaration, Attribute) else "path"
    _undo.enter_context(mock.patch.object(declaration, field, "gone"))
    _undo.enter_context(mock.patch.dict(patches._installed))
    _undo.enter_context(mock.patch.dict(patches._failed))
    for feature in FEATURES:
        if any(declaration is one for one in [feature.check, *(p.target for p in feature.patches)]):
            for change in patches._installed.pop(feature):
                original = change.original or staticmethod(lambda cls, *a, **k: object.__new__(cls))
                _undo.enter_context(mock.patch.object(change.owner, change.name, original))
    patches.install(*FEATURES)
