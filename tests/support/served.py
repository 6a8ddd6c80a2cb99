"""Fixtures for a service in front of a fake engine, and the check that a sample is what that engine saw."""

from contextlib import AsyncExitStack, contextmanager

import numpy as np
import pytest

from tests.support.fake_engine import FakeEngine, Routing, logprobs
from tests.support.service import QWEN, Refused, routing_of, service

WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "The weather in a city.",
        "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
    },
}
WEATHER_CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'


@pytest.fixture
async def engine():
    async with FakeEngine(QWEN, routing=Routing(3, 2, 8)) as fake:
        yield fake


@pytest.fixture
async def start(engine, tmp_path):
    """Starts the service with other settings, and stops it when the test ends."""
    async with AsyncExitStack() as stack:
        yield lambda **settings: stack.enter_async_context(service(engine.url, tmp_path / "data", **settings))


@pytest.fixture
async def api(start):
    return await start()


@contextmanager
def refused(status, code, param=..., match=None):
    with pytest.raises(Refused, match=match) as caught:
        yield caught
    assert (caught.value.status, caught.value.code) == (status, code), caught.value.message
    assert param is ... or caught.value.param == param


def assert_exact(sample, exchange, engine):
    """The sample is the prompt and completion of this exchange, with the engine's logprobs and routing."""
    ids = sample["token_ids"]
    assert ids == exchange.token_ids
    assert sample["logprobs"] == np.where(sample["sampled"], logprobs(0, ids), 0).tolist()
    assert all(sample["sampled"][len(exchange.prompt) :])
    seen = sorted(exchange.media, key=lambda item: item.offset)
    assert [(item["modality"], item["hash"], item["offset"], item["length"]) for item in sample["media"]] == [
        (item.modality, item.sha256, item.offset, item.length) for item in seen
    ]
    if engine.options.routing:
        assert sample["routed_experts"]["start"] == 0
        assert np.array_equal(routing_of(sample), engine.options.routing.rows(0, ids[:-1]))
    else:
        assert sample["routed_experts"] is None
