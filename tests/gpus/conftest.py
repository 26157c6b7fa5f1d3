import pytest

from tests.support.probe import Probe


@pytest.fixture
def machine(new_machine):
    return new_machine()


@pytest.fixture
def probe(machine):
    with Probe(machine.env) as probe:
        yield probe
