import pytest

from tests.support.http import serving


@pytest.fixture(scope="module")
async def client(node):
    async with serving(node) as connected:
        yield connected
