"""Lists the patches of TensorFlow that transfers need."""

from functools import partial

from tfalloc_magic.frameworks import patches
from tfalloc_magic.frameworks.tensorflow import registrations, retracing
from tfalloc_magic.frameworks.tensorflow._compat.keras import PACKAGES
from tfalloc_magic.frameworks.tensorflow.datasets import recording
from tfalloc_magic.frameworks.tensorflow.reducers import summaries
from tfalloc_magic.frameworks.tensorflow.state import op_seeds
from tfalloc_magic.imports import after_import, is_imported


def install() -> None:
    """Installs those that are not in place, without listing devices or starting the context.

    TensorFlow must have been imported. `patches.uninstall` removes them.
    """
    patches.install(*recording.FEATURES, op_seeds.FEATURE, summaries.FEATURE, registrations.FEATURE)
    for package in PACKAGES:
        if is_imported(package):
            retracing.install(package)
        else:
            after_import(package, "retracing", partial(retracing.install, package))
