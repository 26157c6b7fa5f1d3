"""The tests of frameworks use the notebooks of the transfer tests."""

from tests.transfer.conftest import bare_server, nb, new_notebook, tensorflow_server, tf_nb

__all__ = ["bare_server", "nb", "new_notebook", "tensorflow_server", "tf_nb"]
