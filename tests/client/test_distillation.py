"""The sampler's top logprobs, and a teacher's scores."""

import asyncio

import numpy as np
import openai
import pytest

from tests.support import media
from tests.support.fake_engine import Abort, FakeEngine, Mutate, logprobs, top_logprobs
from tests.support.service import QWEN, service
from turnbridge import errors
from turnbridge.client import AsyncClient, AsyncTeacher, Teacher, user


def expected(sample, count):
    """The fake engine's best ids and logprobs at each sampled position."""
    rows = [top_logprobs(at, sample.token_ids[at], count)[:count] for at in np.flatnonzero(sample.sampled)]
    return [[token for token, _ in row] for row in rows], [[logprob for _, logprob in row] for row in rows]


def lists(top):
    return top.ids.tolist(), top.logprobs.tolist()


@pytest.mark.parametrize("shape", ["stock", "prime-rl"])
async def test_top_logprobs_are_kept_through_aborts_streams_and_exports(client, api, engine, shape):
    engine.options.shape = shape
    rollout = await client.create(top_logprobs=3)
    engine.fail(Abort(2), Abort(1))
    first = await rollout.turn(user(media.image()))
    *deltas, second = [each async for each in rollout.stream("More")]
    (sample,), (as_json,) = await rollout.samples(), await api.samples(rollout.id)
    ids, values = expected(sample, 3)
    assert lists(sample.top_logprobs) == (ids, values) == tuple(as_json["top_logprobs"].values())
    assert first.top_logprobs.ids.tolist() + second.top_logprobs.ids.tolist() == ids
    assert [row for delta in deltas if delta.token_ids for row in delta.top_logprobs.ids.tolist()] == ids[8:]


@pytest.mark.parametrize("stream", [False, True])
async def test_a_chat_request_has_its_own_count(client, stream):
    rollout, messages = await client.create(), [{"role": "user", "content": "Hi"}]
    sdk = openai.AsyncOpenAI(base_url=rollout.base_url, api_key=rollout.api_key, _strict_response_validation=True)
    messages += [(await sdk.chat.completions.create(model="m", messages=messages)).choices[0].message, messages[0]]
    reply = await sdk.chat.completions.create(
        model="m", messages=messages, logprobs=True, top_logprobs=2, stream=stream
    )
    choices = [chunk.choices[0] async for chunk in reply] if stream else reply.choices
    entries = [entry for choice in choices if choice.logprobs for entry in choice.logprobs.content]
    (sample,) = await rollout.samples()
    ids, values = expected(sample, 2)
    assert [[top.logprob for top in entry.top_logprobs] for entry in entries] == values[8:]
    assert sample.top_logprobs.ids.tolist() == [[-1, -1]] * 8 + ids[8:]


async def test_too_few_top_logprobs_store_nothing(client, engine):
    rollout = await client.create(top_logprobs=3)
    engine.fail(Mutate(lambda reply: reply["choices"][0]["logprobs"]["content"][1].update(top_logprobs=[])))
    with pytest.raises(errors.EngineError, match="3 top logprobs"):
        await rollout.turn("Hi")
    assert await rollout.samples() == []


async def test_a_teacher_scores_the_exact_tokens_or_is_refused(client):
    rollout = await client.create()
    for colour in ("red", "blue"):
        await rollout.turn(user("What is this?", media.image(colour)))
    (sample,) = await rollout.samples()
    async with FakeEngine(QWEN, api_key="key") as fake, AsyncTeacher(f"{fake.url}/v1", "key") as teacher:
        plain, best = await teacher.score(sample), await teacher.score(sample, top_k=4)
        assert plain.logprobs.tolist() == best.logprobs.tolist() == [0, *logprobs(1, sample.token_ids[1:])]
        assert (plain.top_logprobs, lists(best.top_logprobs)) == (None, expected(sample, 4))
        fake.options.media_tokens = 12
        with Teacher(fake.url, "key") as blocking, pytest.raises(errors.PrefixMismatch, match="media settings"):
            await asyncio.to_thread(blocking.score, sample)


async def test_on_vllm_the_model_as_its_own_teacher_agrees_with_its_sampler(vl_engine, tmp_path):
    async with service(vl_engine.url, tmp_path, vl_engine.model) as api, AsyncClient(api.url) as client:
        rollout = await client.create(top_logprobs=5, sampling={"max_tokens": 6, "seed": 1})
        await rollout.turn(user("What is this?", media.image()))
        *_, cut = [each async for each in rollout.stream(user(media.image("blue")))]
        await rollout.turn([], continue_final_message=True)
        (sample,) = await rollout.samples()
        with pytest.raises(errors.InvalidRequest, match="max allowed: 20"):
            await (await client.create(top_logprobs=21)).turn(user(media.image()))
    async with AsyncTeacher(vl_engine.url) as teacher:
        scores = await teacher.score(sample, top_k=5)
    assert (cut.finish_reason, sample.sampled[-12:].all(), sample.top_logprobs.ids.shape) == ("length", True, (18, 5))
    np.testing.assert_allclose(scores.logprobs[sample.sampled], sample.logprobs[sample.sampled], atol=5e-4)
    np.testing.assert_allclose(scores.top_logprobs.logprobs, sample.top_logprobs.logprobs, atol=5e-4)
    assert (scores.top_logprobs.ids == sample.top_logprobs.ids).mean() > 0.95
