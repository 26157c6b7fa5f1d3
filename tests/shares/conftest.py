import pytest

from tests.support.scripts import Forker


@pytest.fixture(scope="session")
def forker(new_machine, tmp_path_factory):
    forker = Forker(new_machine().env, lambda: tmp_path_factory.mktemp("fork"))
    yield forker
    forker.close()
