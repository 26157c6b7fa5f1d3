"""The notebook's classes and functions that Keras knows by a registered name.

No variable need hold them, so they travel beside the variables.
"""

from __future__ import annotations

from typing import Any

from tfalloc_magic.frameworks.tensorflow.state import keras
from tfalloc_magic.transfer.codec.stand_ins import STAND_INS, Placeholder

_from_elsewhere: dict[str, Any] = {}
_last_seen: dict[str, Any] = {}


def held() -> dict[str, Any]:
    for name, value in keras.registered_objects().items():
        if _last_seen.get(name) is not value:  # Registered here since.
            _last_seen[name] = _from_elsewhere[name] = value
    return dict(_from_elsewhere)


def adopt(objects: dict[str, Any]) -> None:
    if objects:
        held()
        _from_elsewhere.update(objects)
        absent = (*STAND_INS, Placeholder)
        keras.register_objects({k: v for k, v in objects.items() if type(v) not in absent})
