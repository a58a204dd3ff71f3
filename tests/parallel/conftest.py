import pytest

from tests.support.ranks import Ranks


@pytest.fixture(scope="session")
def ranks():
    """`ranks(n).run(case, ...)`, on processes that all tests share."""
    pools = {}
    yield lambda size: pools.setdefault(size, Ranks(size))
    for pool in pools.values():
        pool.close()
