import os

import pytest

from tests.support import speech_engine
from tests.support.fake_engine import FakeEngine
from tests.support.served import api, start  # noqa: F401
from tests.support.service import QWEN


@pytest.fixture
async def engine():
    async with FakeEngine(QWEN, stages=3, speaks=True) as fake:
        yield fake


@pytest.fixture(scope="module")  # it holds over 5 GB, which later tests need
def real_url():
    if url := os.environ.get(speech_engine.URL_VARIABLE):
        yield url
    else:
        with speech_engine.started("turnbridge-speech") as url:
            yield url


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def stream(request):
    return request.param
