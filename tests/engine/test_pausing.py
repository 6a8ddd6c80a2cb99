"""Weight updates on real vLLM under load: callers get whole replies, stitched exactly."""

import asyncio
import itertools
import json

import numpy as np
import pytest

from tests.engine.rollouts import assert_transformers_agrees, play, served
from tests.engine.vllm_client import Vllm
from tests.support import media
from tests.support.service import QWEN, load_renderer

NUM_ROLLOUTS, NUM_TOKENS = 6, 80
SAMPLED = "vllm:generation_tokens_total"


@pytest.fixture(autouse=True)
def unnamed_afterwards(request):
    """Only when the service has gone, since it takes an engine that goes back to `default` for a restarted one."""
    engines = [request.getfixturevalue(name) for name in ("vl_engine", "omni_engine") if name in request.fixturenames]
    yield
    for engine in engines:
        engine.reset()


async def load(api, **sampling):
    """Rollouts of two image turns at once, every other one streamed. Returns (turns, sample) for each."""

    def one(index):
        tails = [media.user(media.image_part(media.noise_image([index, turn])), "Describe it.") for turn in range(2)]
        options = {"max_tokens": NUM_TOKENS, "seed": index} | sampling
        return play(api, *tails, streamed=index % 2 == 1, sampling=options)

    return await asyncio.gather(*map(one, range(NUM_ROLLOUTS)))


async def with_updates(engine, mode, work, every=NUM_TOKENS):
    """Run `work`, with a pause and a new weight version each time that `every` more tokens have been sampled."""
    task = asyncio.ensure_future(work)
    try:
        async with Vllm(engine.url) as vllm:
            last = json.loads(await vllm.get("/weight_info"))["weight_version"]
            for version in itertools.count(1 if last == "default" else int(last) + 1):
                target = await vllm.metric(SAMPLED) + every
                while not task.done() and await vllm.metric(SAMPLED) < target:
                    await asyncio.sleep(0.05)
                if task.done():
                    return task.result()
                await vllm.post(f"/pause?mode={mode}")
                await vllm.post("/update_weight_version", {"new_version": str(version)})
                await asyncio.sleep(0.1)  # for new requests to meet the pause
                await vllm.post("/resume")
    finally:
        task.cancel()


def versions_of(tokens):
    """The weight versions as numbers, checked to cover the sampled positions once each, and never to go back."""
    spans = tokens["weight_versions"]
    covered = [position for span in spans for position in range(span["start"], span["end"])]
    assert covered == (np.flatnonzero(tokens["sampled"]) + tokens.get("start", 0)).tolist()
    versions = [0 if span["version"] == "default" else int(span["version"]) for span in spans]
    assert versions == sorted(versions)
    return versions


async def test_replies_are_whole_and_exact_through_pauses_of_every_mode(vl_engine, tmp_path):
    async with served(vl_engine, tmp_path) as api:
        unbroken = [sample["token_ids"] for _, sample in await load(api)]
        samples = []
        for mode in ("abort", "wait", "keep"):
            played = await with_updates(vl_engine, mode, load(api))
            assert [sample["token_ids"] for _, sample in played] == unbroken, mode
            for rollouts in (played[0::2], played[1::2]):  # whole, then streamed
                assert any(len(set(versions_of(sample))) > 1 for _, sample in rollouts), mode
                num_versions = [len(versions_of(turn)) for turns, _ in rollouts for turn in turns]
                assert (max(num_versions) > 1) == (mode != "wait"), mode
            samples += [sample for _, sample in played]
        assert await api.metric('engine_retries_total{reason="abort"}') > 0
    await assert_transformers_agrees(*samples)


async def test_sampling_masks_are_stitched_across_aborts(omni_engine, tmp_path):
    async with served(omni_engine, tmp_path) as api:
        unbroken = await load(api, top_k=3, max_tokens=40)
        played = await with_updates(omni_engine, "abort", load(api, top_k=3, max_tokens=40), every=40)
    assert any(len(versions_of(turn)) > 1 for turns, _ in played for turn in turns)
    for (_, sample), (_, expected) in zip(played, unbroken, strict=True):
        assert (sample["token_ids"], sample["sampling_mask"]) == (expected["token_ids"], expected["sampling_mask"])
        assert sample["logprobs"] == pytest.approx(expected["logprobs"], abs=5e-4)


@pytest.mark.parametrize("streamed", [False, True])
async def test_a_stop_string_is_found_across_the_join(vl_engine, tmp_path, streamed):
    """The reply is one word over and over, and the stop string is so long that a pause must fall inside it."""
    (word,) = load_renderer(QWEN).encode(" on")
    sampling = {"max_tokens": 400, "allowed_token_ids": [word], "stop": " on" * 150}
    async with served(vl_engine, tmp_path) as api:
        work = play(api, media.user("Go"), streamed=streamed, sampling=sampling)
        (turn,), _ = await with_updates(vl_engine, "abort", work, every=20)
    assert (turn["finish_reason"], turn["usage"]["completion_tokens"]) == ("stop", 150)
    assert len(versions_of(turn)) > 1
