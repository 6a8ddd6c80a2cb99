"""What the service assumes of the speech plug-in, held against the fake engine and the real vllm-omni alike."""

import asyncio
import json

import numpy as np
import pytest

from tests.engine.vllm_client import GENERATE, Vllm
from tests.speech.helpers import ON_REAL_ENGINE, frames, samples_of
from tests.support.fake_engine import fake_engine_process
from tests.support.service import OMNI

START, END, NEWLINE, HELLO = 151644, 151645, 198, 9707
USER, HEADER = [START, 872, NEWLINE, HELLO, END, NEWLINE], [START, 77091, NEWLINE]
PROMPT = USER + HEADER
STOP = 2150


@pytest.fixture(scope="module", params=["fake", pytest.param("real", marks=ON_REAL_ENGINE)])
def url(request):
    if request.param == "real":
        yield request.getfixturevalue("real_url")
    else:
        with fake_engine_process(OMNI, "--speaks", "--routing", "none", "--token-delay", 0.005) as (fake_url, _):
            yield fake_url


@pytest.fixture
async def vllm(url):
    async with Vllm(url) as client:
        yield client


async def speak(vllm, speech, prompt=PROMPT, **params):
    return await vllm.post(GENERATE, vllm.request(prompt, **params) | {"speech": speech})


def speech_of(reply):
    """It comes once, with the finish reason."""
    (event,) = (event for event in reply.events if "speech" in event)
    assert event["choices"][0]["finish_reason"]
    return event["speech"]


async def test_the_talker_describes_itself(vllm):
    talker = json.loads(await vllm.get("/inference/v1/talker"))
    default, *others = talker.pop("voices")
    assert (default, set(others)) == ("ethan", {"aiden", "chelsie"})
    sizes = {"num_codebooks": 16, "codebook_size": 2048, "sample_rate": 24_000, "samples_per_frame": 1920}
    assert talker == {"max_tokens": 13, "stop_token_id": STOP, **sizes}


@pytest.mark.parametrize("count", [0, 1, 4, 5, 30])  # the waveform is made in chunks, of 4 and then 25 frames
async def test_tokens_codes_and_waveform_fit_each_other(vllm, stream, count):
    reply = await speak(vllm, {"voice": "Aiden", "sampling_params": frames(count)}, max_tokens=3, stream=stream)
    speech = speech_of(reply)
    assert (reply.prompt, len(reply.token_ids), len(reply.logprobs)) == (PROMPT, 3, 3)
    assert (len(speech["token_ids"]), len(speech["logprobs"])) == (count + 1, count + 1)
    assert speech["finish_reason"] == "length" and all(-100 < logprob < 0 for logprob in speech["logprobs"])
    codes = np.array(speech["codes"]).reshape(count, 16)
    assert codes[:, 0].tolist() == speech["token_ids"][:-1] and ((codes >= 0) & (codes < 2048)).all()
    assert len(samples_of(speech["wav"])) == max(1920 * count - 555, 0)


async def test_the_stop_token_is_listed_and_has_no_frame(vllm):
    speech = speech_of(await speak(vllm, {"sampling_params": {"max_tokens": 1000}}))
    assert (speech["finish_reason"], speech["token_ids"][-1]) == ("stop", STOP)
    assert len(speech["codes"]) == len(speech["token_ids"]) - 1


async def test_any_prompt_is_answered_in_text_without_speech(vllm, stream):
    reply = await vllm.generate([HELLO, START, HELLO], stream=stream)
    assert len(reply.token_ids) == 2 and not any("speech" in event for event in reply.events)


async def test_what_would_break_the_talker_is_refused_and_it_goes_on(vllm, stream):
    for prompt, params, why in [
        ([HELLO], {}, "does not end in"),
        (USER, {}, "does not end in"),
        ([*PROMPT, HELLO], {}, "does not end in"),
        ([*USER, START], {}, "at position 6"),
        ([*PROMPT, START, HELLO, END, *PROMPT], {}, "at position 9"),
        ([*USER[:3], *[HELLO] * 1009, *USER[-3:], *HEADER], {}, "1024 tokens of user messages"),
        (PROMPT, {"n": 2}, "more than one reply"),
        (PROMPT, {"stop": ["."]}, "stop strings"),
    ]:
        reply = await speak(vllm, {}, prompt, stream=stream, **params)
        assert reply.status == 400 and reply.refused(400, why), (why, reply)
        assert reply.error["message"].startswith("The talker cannot speak")
    assert speech_of(await speak(vllm, {}))


@pytest.mark.parametrize(
    "prompt",
    [HEADER, [HELLO, *PROMPT], [*PROMPT, END, *PROMPT], [*USER[:3], *[HELLO] * 1008, *USER[-3:], *HEADER]],
    ids=["no user", "text first", "two turns", "the longest"],
)
async def test_unusual_prompts_that_pass_the_guard_are_spoken(vllm, prompt):
    assert speech_of(await speak(vllm, {}, prompt, max_tokens=1))["token_ids"]


async def test_badly_typed_and_unknown_options_are_refused(vllm):
    bad = [{"top_k": "5"}, {"top_k": 1.5}, {"temperature": -1}, {"max_tokens": 0}, {"n": 2}, {"min_tokens": 14}]
    for speech in [*({"sampling_params": params} for params in bad), {"voice": "alloy"}, {"voice": 1}, {"a": 1}, "yes"]:
        assert (await speak(vllm, speech)).status == 400, speech
    assert speech_of(await speak(vllm, {}))


async def test_an_aborted_reply_has_no_speech(vllm):
    body = vllm.request(PROMPT, stream=True, max_tokens=3000) | {"speech": {"sampling_params": frames(900)}}
    async with vllm.session.post(GENERATE, json=body) as response:
        await response.content.readuntil(b"\n\n")
        try:
            await vllm.post("/pause?mode=abort")
            rest = await response.text()
        finally:
            await vllm.post("/resume")
    assert '"finish_reason":"abort"' in rest and "speech" not in rest
    assert speech_of(await speak(vllm, {}))


async def test_replies_that_are_spoken_together_keep_their_own_speech(vllm):
    counts = [7, 2, 11, 3]
    replies = await asyncio.gather(*(speak(vllm, {"sampling_params": frames(count)}) for count in counts))
    for count, speech in zip(counts, map(speech_of, replies), strict=True):
        assert [row[0] for row in speech["codes"]] == speech["token_ids"][:count]
        assert len(samples_of(speech["wav"])) == 1920 * count - 555
