"""Retries towards the engine, retries from callers, and callers that leave."""

import asyncio

import pytest

from tests.support.fake_engine import Drop, Hold, Status, StreamError
from tests.support.media import image, image_part, user
from tests.support.served import assert_exact, refused
from tests.support.service import Refused, eventually, service

KEY = {"Idempotency-Key": "k-1"}


async def leave(task, api):
    task.cancel()

    async def has_left():
        return await api.metric("requests_in_flight") == 0

    await eventually(has_left)


@pytest.mark.parametrize("how", ["turn", "streamed_turn"])
@pytest.mark.parametrize("fault", [Drop(), Drop(0), Status(500), Status(502, b"<html>"), Status(429), StreamError(0)])
async def test_a_passing_fault_is_retried(api, engine, how, fault):
    engine.fail(fault, fault)
    turn = await getattr(api, how)(await api.create(), None, "Hi")
    assert_exact(turn, engine.completed[-1], engine)


@pytest.mark.parametrize(("fault", "status"), [(Drop(), 503), (Status(500), 502)])
async def test_a_lasting_fault_ends_within_a_small_budget(api, engine, fault, status):
    engine.fail(*[fault] * 20)
    with pytest.raises(Refused) as caught:
        await api.turn(await api.create(), None, "Hi")
    assert (caught.value.status, caught.value.headers["x-should-retry"]) == (status, "true")
    assert len(engine.exchanges) < 10


@pytest.mark.parametrize("fault", [Drop(2), StreamError(2)])
async def test_a_stream_that_breaks_after_tokens_fails_retryably_and_stores_nothing(api, engine, fault):
    rollout = await api.create()
    engine.options.token_delay = 0.01
    engine.fail(fault)
    with pytest.raises(Refused, match="engine_unavailable"):
        await api.streamed_turn(rollout, None, "Hi")
    assert (await api.tree(rollout))["turns"] == []


async def test_a_turn_outlives_an_engine_restart(api, engine):
    rollout = await api.create()
    first = await api.turn(rollout, None, [user(image_part(image()))])
    engine.fail(Hold(2))
    running = asyncio.create_task(api.turn(rollout, first, "More"))
    await engine.until_held(1)
    await engine.stop()
    engine.release()
    await engine.start()
    await running
    assert_exact((await api.samples(rollout))[0], engine.completed[-1], engine)


async def test_a_keyed_turn_happens_once_also_after_a_restart(engine, tmp_path):
    async with service(engine.url, tmp_path) as api:
        rollout = await api.create(max_turns=1)
        engine.hold()
        copies = asyncio.gather(*(take(rollout, None, "Hi", headers=KEY) for take in [api.turn, api.streamed_turn] * 2))
        await engine.until_held(1)
        with refused(409, "idempotency_conflict"):
            await api.turn(rollout, None, "Bye", headers=KEY)
        engine.release()
        turn, *others = await copies
        assert others == [turn] * 3
    async with service(engine.url, tmp_path) as api:
        assert await api.turn(rollout, None, "Hi", headers=KEY) == turn
        await api.finish(rollout)
        assert await api.streamed_turn(rollout, None, "Hi", headers=KEY) == turn
        with refused(409, "idempotency_conflict"):
            await api.turn(rollout, None, "Hi", headers=KEY, top_k=3)
        assert len(engine.exchanges) == 1
        assert (await api.turn(await api.create(), None, "Hi", headers=KEY))["id"] != turn["id"]


async def test_a_key_whose_turn_failed_can_be_used_again(api, engine):
    rollout = await api.create()
    engine.fail(Status(400, "no"))
    with refused(400, "invalid_request"):
        await api.turn(rollout, None, "Hi", headers=KEY)
    assert_exact(await api.turn(rollout, None, "Hi", headers=KEY), engine.completed[-1], engine)


@pytest.mark.parametrize("how", ["turn", "streamed_turn"])
async def test_a_caller_that_leaves_cancels_the_engine_call(api, engine, how):
    rollout = await api.create()
    engine.fail(Hold(2))
    running = asyncio.create_task(getattr(api, how)(rollout, None, "Hi"))
    await engine.until_held(1)
    await leave(running, api)
    await engine.until(lambda: engine.exchanges[0].client_left)
    assert (await api.tree(rollout))["turns"] == []
    assert await api.metric('turns_total{outcome="cancelled"}') == 1


@pytest.mark.parametrize("claim", ["replay", "continue"])
async def test_a_keyed_turn_runs_on_and_is_exported_once_somebody_has_it(engine, tmp_path, claim):
    async with service(engine.url, tmp_path) as api:
        rollout = await api.create()
        engine.hold()
        running = asyncio.create_task(api.turn(rollout, None, "Hi", headers=KEY))
        await engine.until_held(1)
        await leave(running, api)
        engine.release()

        async def is_stored():
            return (await api.tree(rollout))["turns"]

        await eventually(is_stored)
    async with service(engine.url, tmp_path) as api:
        (unseen,) = (await api.tree(rollout))["turns"]
        assert (unseen["delivered"], await api.samples(rollout)) == (False, [])
        await (api.turn(rollout, None, "Hi", headers=KEY) if claim == "replay" else api.turn(rollout, unseen, "More"))
    async with service(engine.url, tmp_path) as api:
        (sample,) = await api.samples(rollout)
        assert sample["turns"][0] == unseen["id"]
        assert all(turn["delivered"] for turn in (await api.tree(rollout))["turns"])


async def test_a_keyed_turn_that_fails_with_no_caller_is_counted(api, engine):
    engine.fail(Hold(1), Status(400))
    running = asyncio.create_task(api.turn(await api.create(), None, "Hi", headers=KEY))
    await engine.until_held(1)
    await leave(running, api)
    await engine.pause("abort")
    engine.resume()

    async def is_counted():
        return await api.metric('turns_total{outcome="invalid_request"}') == 1

    await eventually(is_counted)


async def test_a_stream_sends_tokens_as_they_come_and_keep_alives_between(start, engine):
    api = await start(keepalive_interval=0.02)
    rollout = await api.create(stream_interval=1)
    engine.fail(Hold(3))
    events, token_ids = api.events(rollout, None, "Hi"), []
    while len(token_ids) < 3:
        _, delta = await anext(events)
        token_ids += delta["token_ids"] if delta else []
    assert [await anext(events) for _ in range(3)] == [(None, None)] * 3
    engine.release()
    async for name, turn in events:
        if name == "turn":
            assert (await api.tree(rollout))["turns"][0]["id"] == turn["id"]
    assert name == "turn"


async def test_a_lost_reply_that_is_continued_on_a_rebuilt_branch_is_trained(api, engine):
    rollout = await api.create(media_window={"keep": 1, "max": 1})
    engine.hold()
    running = asyncio.create_task(api.turn(rollout, None, [user(image_part(image()))], headers=KEY))
    await engine.until_held(1)
    await leave(running, api)
    engine.release()

    async def stored():
        return (await api.tree(rollout))["turns"]

    await eventually(stored)
    (lost,) = await stored()
    assert not lost["delivered"]
    later = await api.turn(rollout, lost, [user(image_part(image()))])
    assert [sample["turns"] for sample in await api.samples(rollout)] == [[lost["id"]], [later["id"]]]
