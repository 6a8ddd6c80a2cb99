"""The service on real vllm-omni with the plug-in, and a tiny Qwen3-Omni whose speech is noise."""

import asyncio
import json
import re
import subprocess
from pathlib import Path

import numpy as np
import openai
import pytest

from tests.engine.rollouts import assert_media, play
from tests.engine.vllm_client import Vllm
from tests.speech.helpers import ON_REAL_ENGINE, frames, samples_of
from tests.support import media
from tests.support.media import audio_part, image_part, input_audio_part, user
from tests.support.served import refused
from tests.support.service import eventually, service
from tests.support.speech_engine import MODEL, PYTHON

pytestmark = ON_REAL_ENGINE

LOW, HIGH, PICTURE = media.audio(220, seconds=1.2), media.audio(880, seconds=2.0), media.noise_image(0, (192, 128))
SHORT = {"max_tokens": 6, "ignore_eos": True, "bad_words": ["<|im_start|>", "<tool_call>"]}


@pytest.fixture
async def api(real_url, tmp_path):
    async with service(real_url, tmp_path, MODEL) as api:
        yield api


def gaps(ours, theirs):
    """The engine computes in bfloat16, where a few tokens are far off, so the test holds the median."""
    return np.abs(np.subtract(ours, theirs))


async def test_transformers_reproduces_three_spoken_turns(api):
    tails = user(audio_part(LOW), "What is this?"), user(image_part(PICTURE), "And this?"), user(audio_part(HIGH))
    speech = {"voice": "chelsie", "sampling": {"temperature": 0.8} | frames(20)}
    turns, sample = await play(api, *tails, sampling=SHORT, speech=speech)
    assert_media(sample, ("audio", LOW), ("image", PICTURE), ("audio", HIGH))
    assert sample["speech"] == [turn["speech"] for turn in turns]

    command = [PYTHON, "-P", Path(__file__).with_name("forward_pass.py"), MODEL]
    done = await asyncio.to_thread(subprocess.run, command, input=json.dumps(sample), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    result, mask = json.loads(done.stdout), np.array(sample["mask"])
    assert mask.sum() == 18
    assert np.median(gaps(np.array(sample["logprobs"])[mask], np.array(result["logprobs"])[mask])) < 0.06

    def talker_gaps(name):
        return gaps([each["logprobs"] for each in sample["speech"]], [each[name] for each in result["speech"]])

    assert np.median(talker_gaps("logprobs")) < 0.03
    for mistake in ("with_other_voice", "with_a_word_lost"):
        assert talker_gaps(mistake).mean() > talker_gaps("logprobs").mean() + 0.005
    assert np.median(talker_gaps("with_m_rope")[1:]) > 0.1  # from the image on
    for ours, theirs in zip(sample["speech"], result["speech"], strict=True):
        assert np.corrcoef(samples_of(ours["url"].partition(",")[2]), theirs["waveform"])[0, 1] > 0.999


async def test_the_openai_sdk_talks_and_resends_audio_ids(api, stream):
    created = await api.call("POST", "/rollouts", {"sampling": SHORT, "speech": {"sampling": frames(3)}})
    history, heard = [], []
    async with openai.AsyncOpenAI(base_url=created["base_url"], api_key=created["api_key"], max_retries=0) as client:
        for tail in (user(input_audio_part(LOW)), user(image_part(PICTURE))):
            history.append(tail)
            body = {"model": "m", "messages": history, "modalities": ["text", "audio"]}
            body["audio"] = {"voice": "aiden", "format": "wav"}
            if stream:
                async with client.chat.completions.stream(**body) as events:
                    async for _ in events:
                        pass
                    audio = events.current_completion_snapshot.choices[0].message.audio
            else:
                audio = (await client.chat.completions.create(**body)).choices[0].message.audio
            history.append({"role": "assistant", "audio": {"id": audio.id}})
            heard.append(f"data:audio/wav;base64,{audio.data}")
    (sample,) = await api.samples(created["id"])
    assert [(speech["voice"], speech["url"]) for speech in sample["speech"]] == [("aiden", url) for url in heard]


async def test_a_sampled_message_start_is_refused_at_the_next_turn_and_harms_no_one(api):
    rollout = await api.create(sampling={"max_tokens": 2}, speech={})
    first = await api.turn(rollout, None, "Hello", allowed_token_ids=[151644])
    assert first["token_ids"][-2:] == [151644] * 2 and first["speech"]
    with refused(400, "unsupported_content", "speech", "im_start"):
        await api.turn(rollout, first, "Go on")
    assert (await api.turn(rollout, None, "Hello"))["speech"]


async def test_a_talker_that_is_aborted_starts_the_whole_reply_again(api, real_url):
    rollout = await api.create(sampling={"max_tokens": 1}, speech={"sampling": frames(60)})
    async with Vllm(real_url) as vllm:

        async def num_texts():
            series = r'^vllm:request_success_total{.*finished_reason="length".*stage="0"} (.*)'
            return re.search(series, await vllm.get("/metrics"), re.MULTILINE)[1]

        async def is_speaking():
            return await num_texts() != before

        before, turn = await num_texts(), asyncio.create_task(api.turn(rollout, None, "Hello"))
        await eventually(is_speaking)
        await vllm.post("/pause?mode=abort")
        await vllm.post("/resume")
    turn = await turn
    assert (turn["restarts"], len(turn["speech"]["codes"])) == (1, 60)
    assert (await api.tree(rollout))["num_turns"] == 1
