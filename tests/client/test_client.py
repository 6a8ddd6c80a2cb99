"""Rollouts through the client, against the service and a fake engine."""

import asyncio
import gc
import multiprocessing
import os
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from openai.types.chat import ChatCompletionMessage

from tests.support import media
from tests.support.fake_engine import Hold, Routing, logprobs
from tests.support.served import WEATHER, WEATHER_CALL
from tests.support.service import eventually
from turnbridge import errors
from turnbridge.client import AsyncClient, Client, Turn, TurnDelta, system, tool_result, user


def assert_saw(sample, engine):
    ids = engine.completed[-1].token_ids
    assert sample.token_ids.tolist() == ids
    assert np.array_equal(sample.logprobs, np.where(sample.sampled, logprobs(0, ids), 0))
    assert np.array_equal(sample.routed_experts.array, engine.options.routing.rows(0, ids[:-1]))


async def test_a_rollout_from_start_to_end(client, engine):
    engine.script(WEATHER_CALL, "Sunny.")
    rollout = await client.create(tools=[WEATHER], metadata={"task": 7}, group="g", max_turns=2)
    first = await rollout.turn([system("Be brief."), user("Where is this?", media.image())])
    (call,) = first.message.tool_calls
    second = await rollout.turn(tool_result(call, "Here:", media.image("blue")), temperature=0.5)
    summary = await rollout.finish(np.float32(0.5), {"steps": np.int64(2)})
    (sample,) = await rollout.samples()

    assert (second.parent, second.message.content, second.sampling.temperature) == (first.id, "Sunny.", 0.5)
    assert (summary.reward, summary.metadata, summary.num_turns) == (0.5, {"task": 7, "steps": 2}, 2)
    assert (sample.turns, sample.reward, sample.group) == ([first.id, second.id], 0.5, "g")
    assert_saw(sample, engine)
    assert np.array_equal(sample.token_ids, np.concatenate([first.token_ids, second.token_ids]))
    assert np.array_equal(sample.routed_experts.array[second.start - 1 :], second.routed_experts.array)
    assert sample.files("image") == [media.image(), media.image("blue")]
    assert (await rollout.tree()).options.max_turns == 2
    await rollout.delete()
    with pytest.raises(errors.RolloutNotFound):
        await rollout.samples()


async def test_arrays_have_the_same_types_in_a_turn_and_a_sample_and_can_be_written(client):
    rollout = await client.create()
    for tokens in (await rollout.turn(user(media.image())), *await rollout.samples()):
        arrays = [tokens.token_ids, tokens.mask, tokens.logprobs, tokens.mm_token_type_ids, tokens.routed_experts.array]
        assert [array.dtype.name for array in arrays] == ["int32", "bool", "float64", "uint8", "uint8"]
        assert all(array.flags.writeable for array in arrays)
        assert np.array_equal(pickle.loads(pickle.dumps(tokens)).routed_experts.array, arrays[-1])


async def test_parents_make_branches(client):
    rollout = await client.create()
    root = await rollout.turn("a")
    left = await rollout.turn("b")
    right = await rollout.turn("c", parent=root)
    below_left = await rollout.turn("d", left.id)
    other = await rollout.turn("e", parent=None)

    paths = [[root.id, right.id], [root.id, left.id, below_left.id], [other.id]]
    assert [sample.turns for sample in await rollout.samples()] == paths
    assert [sample.turns for sample in await rollout.samples(left)] == [[root.id, left.id]]
    assert [sample.turns[-1] for sample in await rollout.samples([right.id, other])] == [right.id, other.id]
    assert await rollout.samples([]) == []


async def test_export_options(client):
    rollout = await client.create(tools=[WEATHER])
    await rollout.turn(user("Look", media.image()))
    (sample,) = await rollout.samples(messages=True, routed_experts=False)
    assert (sample.routed_experts, sample.tools) == (None, [WEATHER])
    assert sample.messages[0].content[1].image_url.url == sample.media[0].url
    assert sample.files("image") == [media.image()]
    assert await (await client.create()).samples() == []


async def test_reattaching_goes_on_from_the_last_reply_that_was_seen(client, api, engine):
    rollout = await client.create()
    assert (await client.rollout(rollout.id)).last_turn is None
    seen = await rollout.turn("a")
    engine.hold()
    # As from a worker that dies. One that cancels its call would give the turn up.
    abandoned = asyncio.create_task(api.turn(rollout.id, seen.id, "b", headers={"Idempotency-Key": "b"}))
    await engine.until_held(1)
    abandoned.cancel()

    async def has_left():
        return await api.metric("requests_in_flight") == 0

    await eventually(has_left)
    engine.release()

    async def is_stored():
        return (await rollout.tree()).num_turns == 2

    await eventually(is_stored)
    again = await AsyncClient(api.url).rollout(rollout.id)
    assert (again.base_url, again.api_key) == (rollout.base_url, rollout.api_key)
    assert (await again.turn("c")).parent == seen.id == rollout.last_turn


async def test_messages_in_the_forms_that_callers_have(client, engine):
    rollout = await client.create(sampling={"max_tokens": 2})
    reply = await rollout.turn("Hi")
    plain = [user("Hi"), {"role": "assistant", "content": reply.message.content}, user("More")]
    from_sdk = ChatCompletionMessage(role="assistant", content=reply.message.content)
    for messages in (plain, (plain[0], reply.message, plain[2]), iter([plain[0], from_sdk, plain[2]])):
        await rollout.turn(messages, parent=None)
    assert len({tuple(exchange.prompt) for exchange in engine.completed[1:]}) == 1
    for alone in (plain[1], reply.message, from_sdk):
        await rollout.turn(alone, parent=None)
    assert len({tuple(exchange.prompt) for exchange in engine.completed[-3:]}) == 1


async def test_listing_filters_and_pages(client):
    made = [
        await client.create(group=f"g{n % 2}", metadata={"step": n // 3, "a&b": "é=1", "on": True}) for n in range(7)
    ]
    await made[4].finish()

    async def listed(**filters):
        ids = [rollout.id for rollout in made]
        return [ids.index(summary.id) async for summary in client.rollouts(page_size=2, **filters)]

    assert await listed() == await listed(metadata={"a&b": "é=1", "on": True}) == list(range(7))
    assert await listed(metadata={"step": 1}, order="newest") == [5, 4, 3]
    assert await listed(group="g0", finished=False) == [0, 2, 6]
    with pytest.raises(errors.InvalidRequest, match="order"):
        await listed(order="best")


async def test_a_stream_ends_with_its_turn(client, engine):
    engine.options.routing = Routing(48, 8, 128)  # the last event is megabytes long
    engine.script("one two three four")
    rollout = await client.create()
    *deltas, turn = [event async for event in rollout.stream("word " * 3000)]
    assert len(deltas) > 1 and all(isinstance(delta, TurnDelta) for delta in deltas) and isinstance(turn, Turn)
    assert "".join(delta.content for delta in deltas) == turn.message.content == "one two three four"
    assert rollout.last_turn == turn.id
    assert_saw((await rollout.samples())[0], engine)


async def test_a_stream_that_fails_midway_raises_and_is_not_repeated(client, engine):
    engine.script("one two three four")
    engine.fail(Hold(after=2))
    rollout = await client.create()
    stream = rollout.stream("Count")
    await anext(stream)
    await engine.stop()
    await engine.start()
    with pytest.raises(errors.EngineUnavailable):
        async for _ in stream:
            pass
    assert len(engine.exchanges) == 1 and rollout.last_turn is None


async def test_many_tasks_wait_at_once(client, engine):
    rollouts = await asyncio.gather(*(client.create() for _ in range(200)))
    engine.hold()
    turns = asyncio.gather(*(rollout.turn("Hi", max_tokens=1) for rollout in rollouts))
    await engine.until_held(200)
    engine.release()
    assert len({turn.id for turn in await turns}) == 200


async def test_many_threads_share_a_blocking_client(api, engine):
    def play(number):
        rollout = client.create(metadata={"number": number})
        turns = [rollout.turn("a"), list(rollout.stream("b"))[-1]]
        rollout.finish(number)
        (sample,) = client.rollout(rollout.id).samples()
        return sample.reward, sample.turns == [turn.id for turn in turns]

    engine.hold()
    with Client(api.url) as client, ThreadPoolExecutor(32) as pool:
        plays = [asyncio.wrap_future(pool.submit(play, number)) for number in range(32)]
        await engine.until_held(32)
        engine.release()
        assert await asyncio.gather(*plays) == [(number, True) for number in range(32)]
        assert await asyncio.to_thread(lambda: len(list(client.rollouts(page_size=5)))) == 32


async def test_leaving_a_blocking_stream_frees_its_connection(api, engine):
    def first_delta():
        return next(client.create().stream("Count"))

    engine.script("one two three four")
    engine.fail(Hold(after=2))
    with Client(api.url) as client:
        assert isinstance(await asyncio.to_thread(first_delta), TurnDelta)

        async def has_left():
            return await api.metric("requests_in_flight") == 0

        await eventually(has_left)


async def test_a_dropped_client_leaves_no_thread_and_no_warning(api, recwarn):
    def use():
        Client(api.url).create().turn("Hi")
        for _ in range(2):
            asyncio.run(unclosed.create())
        gc.collect()

    unclosed = AsyncClient(api.url)
    await asyncio.to_thread(use)
    await eventually(lambda: "turnbridge-client" not in {thread.name for thread in threading.enumerate()})
    assert not [warning for warning in recwarn if "Unclosed" in str(warning.message)]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
async def test_a_rollout_can_be_pickled_or_inherited_by_a_fork(api):
    def in_child(rollout):
        rollout.turn("c")
        os._exit(0)  # a fork of a pool's thread cannot run Python's exit handlers

    def use():
        rollout = Client(api.url).create()
        root = rollout.turn("a")
        assert pickle.loads(pickle.dumps(rollout)).turn("b").parent == root.id
        child = multiprocessing.get_context("fork").Process(target=in_child, args=(rollout,))
        child.start()
        child.join()
        rollout.turn("d")
        return child.exitcode, [sample.turns[0] == root.id for sample in rollout.samples()]

    assert await asyncio.to_thread(use) == (0, [True] * 3)


async def test_the_key_and_url_can_come_from_the_environment(start, monkeypatch):
    api = await start(api_key="operator")
    with pytest.raises(errors.Unauthorized):
        await AsyncClient(api.url).create()
    monkeypatch.setenv("TURNBRIDGE_URL", api.url.removeprefix("http://") + "/")
    monkeypatch.setenv("TURNBRIDGE_API_KEY", "operator\n")
    assert (await AsyncClient().create()).base_url.startswith(api.url)


def test_importing_the_client_loads_neither_transformers_nor_the_server():
    code = "import sys, turnbridge.client; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"transformers", "tokenizers", "pydantic", "torch", "aiohttp.web"} & set(modules)
    own = {name.split(".")[1] for name in modules if name.startswith("turnbridge.")}
    assert own == {"client", "wire", "errors", "chat"}
