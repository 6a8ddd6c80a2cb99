"""An SDK's retry has no key. It gets a lost reply back, and never another caller's."""

import asyncio

import pytest

from tests.dialects.harnesses import Chat
from tests.support.fake_engine import Status
from tests.support.served import refused
from tests.support.service import eventually, service


def attempt(number):
    return {"x-stainless-retry-count": str(number)}


async def test_identical_calls_across_an_outage_get_a_reply_each(start, engine, kind, stream):
    harness = (await kind.open(await start(engine_retry_timeout=0.1), stream=stream)).say("Hi")
    harness.client = harness.client.with_options(max_retries=20)
    await engine.stop()
    calls = asyncio.gather(*(harness.ask(keep=False) for _ in range(5)))

    async def all_have_failed():
        return await harness.api.metric('turns_total{outcome="engine_unavailable"}') >= 5

    await eventually(all_have_failed)
    await engine.start()
    replies = await calls
    assert len({reply.text for reply in replies}) == 5
    assert {sample["turns"][0] for sample in await harness.samples()} == {reply.id for reply in replies}


async def test_a_retry_does_not_share_a_turn_whose_caller_waits(api, engine, kind):
    harness = (await kind.open(api)).say("Hi")
    engine.hold()
    calls = []
    for number in (0, 1, 1, 2):
        calls.append(asyncio.create_task(harness.post(attempt(number))))
        await engine.until_held(len(calls))
    engine.release()
    assert len({reply["id"] for reply in await asyncio.gather(*calls)}) == 4


async def test_a_turn_goes_to_one_retry_of_each_number(engine, tmp_path):
    async with service(engine.url, tmp_path) as api:
        harness = (await Chat.open(api)).say("Hi")
        first = await harness.post()
        assert [(await harness.post(attempt(number)))["id"] for number in (1, 2)] == [first["id"]] * 2
    async with service(engine.url, tmp_path) as harness.api:
        assert (await harness.post(attempt(2)))["id"] != first["id"]


async def test_a_retry_gets_none_of_several_replies_that_were_all_delivered(api, engine):
    harness = (await Chat.open(api)).say("Hi")
    engine.hold()
    calls = asyncio.gather(harness.post(), harness.post())
    await engine.until_held(2)
    engine.release()
    ids = {reply["id"] for reply in await calls}
    assert (await harness.post(attempt(1)))["id"] not in ids


async def test_a_retry_does_not_get_a_turn_that_has_been_continued(api):
    harness = (await Chat.open(api)).say("Hi")
    first = await harness.ask()
    await harness.say("And?").ask()
    assert (await harness.post(attempt(1), messages=harness.history[:1]))["id"] != first.id


@pytest.mark.parametrize("order", ["before", "after"])
async def test_a_retry_of_a_failed_attempt_samples_afresh(api, engine, order):
    harness = (await Chat.open(api)).say("Hi")
    other = order == "before" and await harness.post()
    engine.fail(*[Status(500)] * 3)
    with refused(502, "engine_error"):
        await harness.post()
    other = other or await harness.post()
    retried = await harness.post(attempt(1))
    assert retried["id"] != other["id"]
    assert (await harness.post(attempt(2)))["id"] == retried["id"]


async def test_a_retry_of_an_attempt_refused_unread_samples_afresh_also_after_a_restart(engine, tmp_path):
    async with service(engine.url, tmp_path) as api:
        harness = (await Chat.open(api)).say("Hi")
        other = await harness.post()
        api.bridge.is_draining = True
        with refused(503, "draining"):
            await harness.post()
    async with service(engine.url, tmp_path) as harness.api:
        assert (await harness.post(attempt(1)))["id"] != other["id"]
