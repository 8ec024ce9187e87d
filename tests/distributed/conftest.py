import pytest

from tests.distributed.ranks import Ranks


@pytest.fixture(scope="session")
def ranks():
    """Starts its processes on first use."""
    ranks = Ranks()
    yield ranks
    ranks.stop()
