import pytest

from tests.support.served import api, engine, start  # noqa: F401
from turnbridge.client import AsyncClient


@pytest.fixture
async def client(api):  # noqa: F811
    async with AsyncClient(api.url) as made:
        yield made
