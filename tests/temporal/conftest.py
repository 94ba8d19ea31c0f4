import pytest

from support.workflows import Workflows


@pytest.fixture
def workflows(temporal_address):
    return Workflows(temporal_address)
