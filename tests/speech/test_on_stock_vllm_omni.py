"""The service in front of a vllm-omni without the plug-in, whose talker a prompt without a chat turn would end."""

import pytest

from tests.engine.vllm_client import Vllm
from tests.speech.helpers import ON_REAL_ENGINE, frames, samples_of
from tests.support import speech_engine
from tests.support.media import user
from tests.support.served import refused
from tests.support.service import load_renderer, service

pytestmark = ON_REAL_ENGINE  # one worker runs all of these, so two such engines never run at once


@pytest.fixture(scope="module")
def stock_url():
    # Without the prefix cache, turnbridge asks for no routed experts, which vllm-omni would refuse to start with.
    with speech_engine.started("vllm-omni", "--no-enable-prefix-caching") as url:
        yield url


async def test_speech_is_unsupported_and_the_talker_lives(stock_url, tmp_path):
    async with service(stock_url, tmp_path, speech_engine.MODEL, ready=False) as api, Vllm(stock_url) as vllm:
        with refused(400, "unsupported_content", "speech", "without the speech plug-in"):
            await api.turn(await api.create(speech={}), None, "Hello")
        with refused(503, "engine_unavailable", match="without the speech plug-in"):
            await api.turn(await api.create(), None, "Hello")

        body = {"messages": [user("Hello")], "sampling_params_list": [{"max_tokens": 2}, frames(3)]}
        reply = await vllm.post("/v1/chat/completions", body | {"modalities": ["text", "audio"]})
        assert len(samples_of(reply.choices[-1]["message"]["audio"]["data"])) == 3 * 1920 - 555


async def test_its_token_route_does_not_return_the_thinkers_reply(stock_url):
    """That is why text is refused too. Only if the talker happens to end before the thinker does it work."""
    prompt = load_renderer(speech_engine.MODEL).encode("<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n")
    async with Vllm(stock_url) as vllm:
        replies = [await vllm.generate(prompt, max_tokens=1) for _ in range(8)]
    assert any(reply.error or reply.prompt != prompt for reply in replies)
