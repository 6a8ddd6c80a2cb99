"""A training step through HAProxy."""

import asyncio
import json
import shutil
from collections import Counter

import anthropic
import openai
import pytest

from tests.deploy.fleet import KEY, front_door, replica_of
from tests.support.fake_engine import FakeEngine
from tests.support.paths import ROOT
from tests.support.served import refused
from tests.support.service import QWEN
from tests.support.step import count_calls, play
from turnbridge import errors
from turnbridge.client import AsyncClient

HELLO = {"model": "any", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 8}


@pytest.fixture
async def client(fleet):
    async with AsyncClient(fleet.api.url, KEY) as made:
        yield made


def on(fleet, name):
    return AsyncClient(f"{fleet.api.url}/replicas/{name}", KEY)


async def test_256_rollouts_on_three_replicas_take_ten_calls(fleet, client, monkeypatch):
    made = await asyncio.gather(*(play(client, f"task-{n // 8}", 8) for n in range(256)))
    assert len({replica_of(rollout.id) for rollout in made}) == 3
    calls, stream = count_calls(monkeypatch), client.groups()
    groups = [await anext(stream) for _ in range(32)]
    await stream.aclose()
    assert await client.delete(groups) == 256
    assert Counter(sample.rollout for group in groups for sample in group.samples) == Counter(r.id for r in made)
    assert len(calls) == 10


async def test_a_split_group_is_joined_and_a_cursor_outlives_a_replica_that_is_down(fleet, client, engine):
    for name in ("r0", "r1"):
        await play(on(fleet, name), "split", 2)
    await play(on(fleet, "r2"), "waits", 2)
    (first,) = [group async for group in client.groups(wait=0)]
    assert {replica_of(id) for id in first.ids} == {"r0", "r1"}

    await fleet.stop("r2")
    await play(on(fleet, "r0"), "while down", 1)
    stream = client.groups(first.cursor)
    second = await anext(stream)
    await stream.aclose()
    assert second.name == "while down"

    stream = client.groups(second.cursor)
    await fleet.start("r2", engine)
    await play(on(fleet, "r1"), "waits", 2)
    third = await anext(stream)
    await stream.aclose()
    assert (third.name, len(third.samples)) == ("waits", 2)
    with pytest.raises(errors.InvalidRequest, match="proxy"):
        await anext(on(fleet, "r0").groups(third.cursor))


async def test_a_replica_that_stays_down_does_not_hold_a_group_for_ever(fleet, client):
    here, _ = [await play(on(fleet, name), "split", 2) for name in ("r0", "r1")]
    await fleet.stop("r1")
    assert [group async for group in client.groups(wait=0, idle_timeout=0.001)] == [], "it may be back at once"
    stream = client.groups(idle_timeout=0.05)
    group = await anext(stream)
    await stream.aclose()
    assert (group.ids, group.missing) == ([here.id], 1)


async def test_lists_exports_and_deletes_cover_every_replica_or_fail(fleet, client):
    for reward in range(6):
        await (await play(on(fleet, f"r{reward % 3}"), None, None, metadata={"step": reward // 5})).finish(reward)
    assert [each.reward async for each in client.rollouts(order="reward_desc", page_size=1)] == [5, 4, 3, 2, 1, 0]
    assert sorted([each.reward async for each in client.samples(metadata={"step": 0})]) == [0, 1, 2, 3, 4]
    for method, path in [
        ("GET", "/samples"),
        ("DELETE", "/rollouts?finished=true"),
        ("GET", "/policy"),
        ("PUT", "/policy"),
        ("DELETE", "/policy"),
    ]:
        with refused(400, "invalid_request", match="/replicas/NAME/"):
            await fleet.api.call(method, path)
    assert await client.delete(metadata={"step": 0}) == 5

    await fleet.stop("r1")
    impatient = AsyncClient(fleet.api.url, KEY, retry_for=0)
    with pytest.raises(errors.EngineUnavailable):
        [each async for each in impatient.samples()]
    with pytest.raises(errors.EngineUnavailable, match=r"1 of 3 replicas failed\. r1"):
        await impatient.delete(finished=True)


async def test_the_policy_reaches_every_replica_and_names_those_that_it_did_not(tmp_path):
    async with FakeEngine(QWEN) as one, FakeEngine(QWEN) as other, front_door(tmp_path) as fleet:
        direct = await fleet.start("r0", one)
        await fleet.start("r1", other)
        client = AsyncClient(fleet.api.url, KEY, retry_for=0)
        assert [status.version for status in await client.set_policy(1, "/1")] == ["1", "1"]

        await other.stop()
        await other.start()  # with its first weights, so r1 waits for the trainer
        await fleet.until("r1", "not_ready")
        await client.set_policy(2, "/2")
        assert [(each.state, each.version) for status in await client.policy() for each in status.engines] == [
            ("ready", "2")
        ] * 2

        await other.stop()
        await other.start()
        await fleet.until("r1", "not_ready")
        await client.forget_policy()
        await fleet.until("r1", "ready")

        await fleet.stop("r1")
        with pytest.raises(errors.EngineUnavailable, match="r1: "):
            await client.set_policy(3, "/3")
        assert (await direct.call("GET", "/policy"))["version"] == "3"


async def test_the_fixed_url_finds_the_replica_from_the_key(fleet):
    for name in ("r0", "r1", "r2"):
        rollout = await on(fleet, name).create()
        async with openai.AsyncOpenAI(base_url=f"{fleet.api.url}/v1", api_key=rollout.api_key, max_retries=0) as sdk:
            await sdk.chat.completions.create(**HELLO)
        async with anthropic.AsyncAnthropic(base_url=fleet.api.url, api_key=rollout.api_key, max_retries=0) as sdk:
            await sdk.messages.create(**HELLO)
        assert (await rollout.tree()).num_turns == 2
    for key in ("", KEY, rollout.api_key[:-1], "tbr-" + "0" * 48):
        with refused(401, "unauthorized"):
            await fleet.api.call("GET", "/v1/models", headers={"x-api-key": key})


async def test_the_fixed_url_finds_a_key_of_format_1(engine, tmp_path):
    stored = ROOT / "tests/service/stored"
    shutil.copytree(stored / "1", tmp_path / "r0")
    then = json.loads((stored / "1.json").read_text())["finished"]
    key = {"x-api-key": then["api_key"]}
    async with front_door(tmp_path) as fleet:
        for name in ("r0", "r1", "r2"):
            await fleet.start(name, engine)
        await fleet.stop("r0")
        with refused(503, "engine_unavailable"):
            await fleet.api.call("GET", "/v1/rollout", headers=key)
        await fleet.start("r0", engine)
        for _ in range(4):
            assert await fleet.api.call("GET", "/v1/rollout", headers=key) == {"id": then["id"]}
        with refused(409, "rollout_finished"):
            await fleet.api.call("POST", "/v1/chat/completions", HELLO, headers=key)
