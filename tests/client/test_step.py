"""Collecting a step's groups, resuming after a crash, and deleting them."""

import asyncio
import json
import pickle
import random
from collections import Counter
from itertools import islice

import pytest
from yarl import URL

from tests.support import media
from tests.support.service import service
from tests.support.step import count_calls, play
from turnbridge import errors
from turnbridge.client import AsyncClient, Client, ConnectionFailed, IncompleteExport, bulk, user


async def ready(client, cursor=None, **options):
    return [group async for group in client.groups(cursor, wait=0, **options)]


async def test_256_rollouts_are_collected_and_deleted_in_four_calls(client, api, monkeypatch):
    await asyncio.gather(*(play(client, f"task-{n // 8}", 8) for n in range(256)))
    calls = count_calls(monkeypatch)

    def step():
        with Client(api.url) as trainer:
            groups = list(islice(trainer.groups(), 32))
            return groups, trainer.delete(groups)

    groups, num_deleted = await asyncio.to_thread(step)
    assert [len(group.samples) for group in groups] == [8] * 32
    assert all(sample.group == group.name for group in groups for sample in group.samples)
    assert (num_deleted, len(calls), await api.metric("stored_rollouts")) == (256, 4, 0)


async def test_a_group_comes_when_its_last_rollout_finishes(client):
    slow = await play(client, "slow", 2, finish=False)
    await play(client, "slow", 2)
    groups = client.groups()
    waiting = asyncio.ensure_future(anext(groups))
    fast = [(await play(client, "fast", 2)).id for _ in range(2)]
    assert [sample.rollout for sample in (await waiting).samples] == fast
    await slow.finish(0.5)
    group = await anext(groups)
    assert (group.name, group.missing, [each.reward for each in group.rollouts]) == ("slow", 0, [1, 0.5])
    await groups.aclose()


async def test_without_a_size_each_rollout_is_its_own_group(client):
    for group in (None, "g", "g"):
        await play(client, group, None, metadata={"step": 1})
    await play(client, None, None, metadata={"step": 2})
    assert [group.name for group in await ready(client, metadata={"step": 1})] == [None, "g", "g"]
    assert [len(group.samples) for group in await ready(client, group_size=2)] == [1, 2, 1]


async def test_failed_and_stale_rollouts_are_dropped_unread(client, monkeypatch):
    await client.set_policy(1, "/1")
    stale = await play(client, "g", 4)
    await client.set_policy(2, "/2")
    failed = await play(client, "g", 4, finish=False)
    await failed.finish(failed=True)
    refused, good = await play(client, "g", 4, metadata={"skip": True}), await play(client, "g", 4)
    calls = count_calls(monkeypatch)
    (group,) = await ready(client, min_version=2, keep=lambda summary: not summary.metadata)
    assert [each.id for each in group.dropped] == [stale.id, failed.id, refused.id]
    assert [sample.rollout for sample in group.samples] == [good.id]
    assert [value for call in calls for key, value in call.query if key == "id"] == [good.id]
    assert await client.delete(group) == 4


async def test_a_dead_worker_does_not_hold_its_group(client):
    done, dead = await play(client, "g", 3), await play(client, "g", 3, finish=False)  # the third was never created
    alone = await play(client, "all dead", 2, finish=False)
    assert await ready(client) == []
    groups = client.groups(idle_timeout=0.05)
    first, second = await anext(groups), await anext(groups)
    await groups.aclose()
    assert ([sample.rollout for sample in first.samples], first.missing, first.ids) == (
        [done.id],
        2,
        [done.id, dead.id],
    )
    assert (second.samples, second.missing, second.ids) == ([], 2, [alone.id])
    assert await ready(client, second.cursor, idle_timeout=0.05) == []

    await dead.finish(1)  # it was only slow
    (late,) = await ready(client, second.cursor)
    assert (late.name, late.ids, late.missing) == ("g", [dead.id], 2)
    assert await ready(client, late.cursor, idle_timeout=0.05) == []


@pytest.mark.parametrize("seed", range(6))
async def test_no_group_is_missed_or_doubled_across_crashes(client, api, seed, monkeypatch):
    monkeypatch.setattr(bulk, "MAX_PAGE", 4)
    rng = random.Random(seed)
    sizes = {f"g{n}": rng.randint(1, 4) for n in range(10)}
    running = [await play(client, name, size, finish=False) for name, size in sizes.items() for _ in range(size)]
    rng.shuffle(running)
    cursor, finished, given = None, [], []
    while running:
        for _ in range(min(rng.randint(1, 7), len(running))):
            finished.append(running.pop())
            await finished[-1].finish(1)
        if (again := rng.choice(finished)).id not in {id for group in given for id in group.ids}:
            await again.finish(0.5)
        async with AsyncClient(api.url) as trainer:
            groups = trainer.groups(cursor, wait=0, batch_bytes=rng.choice([1, 2**20]))
            async for group in groups:
                if rng.random() < 0.4:  # it crashes before it has saved this group's cursor
                    break
                given.append(group)
                cursor = group.cursor
                if rng.random() < 0.5:
                    await trainer.delete(group)
            await groups.aclose()
    given += await ready(client, cursor)
    assert sorted((group.name, len(group.samples)) for group in given) == sorted(sizes.items())
    assert Counter(id for group in given for id in group.ids) == Counter(rollout.id for rollout in finished)


async def test_a_reader_outlasts_a_restart_and_gives_up_after_retry_for(engine, tmp_path):
    async with service(engine.url, tmp_path) as api:
        client, port = AsyncClient(api.url), URL(api.url).port
        await play(client, "first", 1)
        await play(client, "second", 2)
        groups, impatient = client.groups(), AsyncClient(api.url, retry_for=0.1).groups()
        assert [(await anext(each)).name for each in (groups, impatient)] == ["first"] * 2
        waiting = asyncio.ensure_future(anext(groups))
    with pytest.raises(ConnectionFailed):
        await anext(impatient)
    async with service(engine.url, tmp_path, port=port):
        await play(client, "second", 2)
        assert len((await waiting).samples) == 2
        await groups.aclose()


async def test_samples_come_in_batches_and_their_messages_are_json(client, monkeypatch):
    made = [await client.create(metadata={"step": 1}) for _ in range(3)]
    for rollout in made:
        turn = await rollout.turn(user("Look", media.image()), label="main")
        await rollout.turn("A title", None, label="title")
        await rollout.finish(turn_rewards={turn.id: 2}, failed=rollout is made[1])
    calls = count_calls(monkeypatch)
    samples = [each async for each in client.samples(metadata={"step": 1}, label="main", messages=True, batch_bytes=1)]
    assert [(each.rollout, each.turn_spans[0].reward) for each in samples] == [(made[0].id, 2), (made[2].id, 2)]
    assert [call.path for call in calls].count(("samples",)) == 2
    messages = json.loads(json.dumps(pickle.loads(pickle.dumps(samples[0])).messages))
    assert messages[0] == media.user("Look", media.image_part(media.image()))
    assert [each.rollout async for each in client.samples(failed=True)] == [made[1].id] * 2
    assert await client.delete(metadata={"step": 1}, failed=False) == 2


async def test_damage_is_warned_of(client, tmp_path):
    cut, lost = await play(client, "g", 2, finish=False), await play(client, "g", 2)
    await cut.turn("More")
    await cut.finish()
    path = tmp_path / "data/rollouts" / cut.id
    path.write_bytes(path.read_bytes()[:-1])
    path.with_name(lost.id).unlink()
    with pytest.warns(IncompleteExport, match=cut.last_turn):
        assert [len(sample.turns) for sample in await cut.samples()] == [1]
    with pytest.warns(IncompleteExport) as warned:
        (group,) = await ready(client)
    assert [lost.id in str(each.message) for each in warned] == [False, True]
    assert ([each.id for each in group.rollouts], [each.id for each in group.dropped]) == ([cut.id], [lost.id])


async def test_bad_input_is_refused_and_changes_nothing(client):
    rollout = await play(client, "g", 1, finish=False)
    for call, match in [
        (client.delete(), "which rollouts"),
        (client.delete(group=None, metadata={}), "which rollouts"),
        (client.delete(grup="g"), "grup is not a filter"),
        (client.delete([rollout], group="other"), "either"),
        (rollout.finish(turn_rewards={rollout.last_turn: float("nan")}), "finite"),
        (rollout.samples(label=[]), "empty"),
        (ready(client, "nonsense"), "cursor"),
        (ready(client, idle_timeout=0), "above 0"),
    ]:
        with pytest.raises(errors.InvalidRequest, match=match):
            await call
    assert await client.delete([]) == 0
    assert not (await rollout.tree()).finished


async def test_the_policy_is_set_and_read(client, tmp_path):
    (status,) = await client.set_policy(7, tmp_path)
    assert (status.version, [engine.state for engine in status.engines]) == ("7", ["ready"])
    assert await client.policy() == [status]
