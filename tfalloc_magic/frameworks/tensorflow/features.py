"""Lists the patches of TensorFlow that transfers need."""

from tfalloc_magic.frameworks import patches
from tfalloc_magic.frameworks.tensorflow.datasets import recording
from tfalloc_magic.frameworks.tensorflow.reducers import summaries
from tfalloc_magic.frameworks.tensorflow.state import op_seeds


def install() -> None:
    """Installs those that are not in place, without listing devices or starting the context.

    TensorFlow must have been imported. `patches.uninstall` removes them.
    """
    patches.install(*recording.FEATURES, op_seeds.FEATURE, summaries.FEATURE)
