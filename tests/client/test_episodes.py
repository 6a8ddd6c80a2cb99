"""The parts of the trainer plug-ins that need no trainer: playing an episode, and checking its samples for TRL."""

import asyncio
from types import SimpleNamespace

import pytest

from tests.support import media
from turnbridge.client import AsyncClient, user
from turnbridge.trainers import play
from turnbridge.trainers.trl_rollouts import branches_of, completion_of, rollout_options


@pytest.fixture
async def client(api):
    async with AsyncClient(api.url) as client:
        yield client


async def stored(client):
    return [(summary.finished, summary.failed) async for summary in client.rollouts()]


async def greets(rollout, row):
    await rollout.turn(row.get("messages", "Hi"), **row.get("sampling", {}))
    return 0.5


@pytest.mark.parametrize(("keep", "left"), [(False, []), (True, [(True, False)])])
async def test_an_episode_gives_its_samples_with_its_reward(client, keep, left):
    (sample,) = await play(client, greets, {}, {"group": "g"}, keep=keep)
    assert (sample.reward, sample.group) == (0.5, "g")
    assert await stored(client) == left


@pytest.mark.parametrize(("keep", "left"), [(False, []), (True, [(True, True)])])
async def test_an_episode_that_raises_is_deleted_or_marked_as_failed(client, keep, left):
    with pytest.raises(AttributeError):
        await play(client, greets, None, {}, keep=keep)
    assert await stored(client) == left


async def test_an_episode_that_is_cancelled_as_it_begins_leaves_no_rollout(client):
    playing = asyncio.create_task(play(client, greets, {}, {}, keep=True))
    await asyncio.sleep(0)
    playing.cancel()
    await asyncio.wait([playing])
    assert playing.cancelled() and await stored(client) == [(True, True)]


def test_the_users_options_win_over_the_config_key_by_key():
    config = SimpleNamespace(
        temperature=0.7, top_k=0, max_completion_length=9, generation_kwargs={"top_k": 5}, chat_template_kwargs={"a": 1}
    )
    own = {"max_turns": 3, "sampling": {"max_tokens": 2}, "template_kwargs": {"b": 2}}
    options = rollout_options(config, own, {})
    assert rollout_options(config, lambda row: row["options"], {"options": own}) == options
    sampling = {key: value for key, value in options.pop("sampling").items() if value is not None}
    assert sampling == {"temperature": 0.7, "top_k": 5, "max_tokens": 2}
    assert options == {"max_turns": 3, "template_kwargs": {"a": 1, "b": 2}}


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ({"sampling": {"temperature": 0.5}}, "at temperature 0.5, and the trainer's is 1"),
        ({"sampling": {"repetition_penalty": 1.1}}, "repetition_penalty, which TRL's logprobs leave out"),
        ({"sampling": {"top_k": 5}}, "top_k, so the trainer needs the tokens that were left"),
        ({"messages": user(media.image())}, "image input"),
    ],
)
async def test_a_sample_that_trl_would_misread_is_refused(client, row, problem):
    samples = await play(client, greets, row, {})
    with pytest.raises(ValueError, match=problem):
        branches_of(samples, 1.0, modalities=set())


async def test_a_sampling_mask_gives_the_candidates_of_each_trained_token(engine, start):
    async def forks(rollout, _):
        first = await rollout.turn("Hi")
        for text in ("One", "Two"):
            await rollout.turn(text, parent=first)

    engine.options.sampling_masks = True
    async with AsyncClient((await start()).url) as client:
        samples = await play(client, forks, {}, {"sampling": {"top_k": 3}})
    _, second = branches_of(samples, 1.0, modalities=set())
    mask, num_trained = second.sample.sampling_mask, second.sample.mask.sum()
    assert num_trained < len(mask.counts)  # the first reply trains in the first sample
    assert [len(ids) for ids in second.candidates] == mask.counts[-num_trained:].tolist()
    assert all(
        token in ids for token, ids in zip(second.sample.token_ids[second.positions], second.candidates, strict=True)
    )


async def test_the_completion_starts_after_the_prompts_own_examples(client, engine):
    async def with_example(rollout, _):
        await rollout.turn([user("1 + 1?"), {"role": "assistant", "content": "2"}, user("2 + 2?")])
        await rollout.turn(user("And here?", media.image()))

    engine.script("4", "5")
    completion = completion_of(await play(client, with_example, {}, {}, messages=True))
    assert [message["content"] for message in completion] == ["4", "And here?", "5"]
