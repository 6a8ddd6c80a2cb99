import pytest

from tests.dialects.harnesses import HARNESSES
from tests.support.served import api, engine, start  # noqa: F401


@pytest.fixture(params=HARNESSES, ids=lambda kind: kind.__name__.lower())
def kind(request):
    return request.param


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def stream(request):
    return request.param
