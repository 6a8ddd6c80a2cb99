"""Summaries, the finish order, and bulk export and delete, over plain HTTP."""

import asyncio
import json
import random

import msgspec
import pytest

from tests.support.media import image_part, noise_image, user
from tests.support.served import WEATHER, refused
from tests.support.service import eventually, service
from tests.support.small_disk import stored_files

ENCODINGS = {"application/json": json.loads, "application/msgpack": msgspec.msgpack.decode}


async def played(api, content="Hi", **options):
    rollout = await api.create(**options)
    await api.turn(rollout, None, content)
    return rollout


async def listed(api, **query):
    page = await api.call("GET", "/rollouts", params=query)
    return [summary["id"] for summary in page["rollouts"]], page["next"]


async def test_a_summary_says_enough_to_drop_a_rollout_unread(start, engine):
    api, picture = await start(cache_bytes=1), noise_image(1)
    rollout = await api.create(group="g", group_size=4, tools=[WEATHER])
    await api.set_policy(3, path="/3")
    engine.script("<tool_call>\nnonsense\n</tool_call>")
    first = await api.turn(rollout, None, [user(image_part(picture))])
    await api.set_policy(4, path="/4")
    turns = [first, *[await api.turn(rollout, first, [user(image_part(picture))], max_tokens=2) for _ in range(2)]]
    summary = await api.finish(rollout, failed=True)
    assert summary["num_tokens"] == sum(len(turn["token_ids"]) for turn in turns)
    assert summary["num_sampled"] == sum(sum(turn["sampled"]) for turn in turns)
    assert summary["bytes"] == await api.metric("stored_bytes") > len(picture)
    assert (summary["weight_versions"], summary["group_size"], summary["failed"]) == (["3", "4"], 4, True)
    assert (summary["num_cut"], summary["num_bad_calls"], summary["num_forks"]) == (2, 1, 0)
    assert (await listed(api, min_version=3))[0] == [rollout] and (await listed(api, min_version=4))[0] == []

    again = await api.finish(rollout, reward=1)
    assert all(again[key] == summary[key] for key in ("failed", "finished_at", "finish_order"))


async def test_the_finish_order_outlives_deletes_restarts_and_a_clock_set_back(engine, tmp_path, monkeypatch):
    async with service(engine.url, tmp_path) as api:
        a, b, c = [await api.create() for _ in range(3)]
        assert await listed(api, order="finished") == ([], "0")
        for rollout in (c, a, c):
            await api.finish(rollout)
        found, cursor = await listed(api, order="finished")
        assert found == [c, a]
        assert await listed(api, order="finished", after=cursor) == ([], cursor)
        await api.delete(a)
    monkeypatch.setattr("time.time", lambda: 1e9)
    async with service(engine.url, tmp_path) as api:
        await api.finish(b)
        assert (await listed(api, order="finished", after=cursor))[0] == [b]


async def test_an_empty_page_is_held_until_a_match_finishes_or_the_service_drains(api):
    other, wanted = await api.create(), await api.create(group="g")
    assert await listed(api, order="finished", wait=0.01) == ([], "0")

    async def is_held():
        return await api.metric("requests_in_flight") == 1

    waiting = asyncio.create_task(listed(api, order="finished", wait=600, group="g"))
    await eventually(is_held)
    await api.finish(other)
    await api.finish(wanted)
    found, cursor = await waiting
    assert found == [wanted]

    waiting = asyncio.create_task(listed(api, order="finished", wait=600, after=cursor))
    await eventually(is_held)
    api.bridge.is_draining = True
    assert await waiting == ([], cursor)


async def test_each_order_holds_across_pages(api):
    rng = random.Random(0)
    for reward in [None, 0.5, -1e-7, 0.5, 1e22, None, 0, 0.1 + 0.2, 0.5, -3]:
        await api.finish(await played(api, "word " * rng.randint(1, 3)), reward=reward)
    everything = (await api.call("GET", "/rollouts"))["rollouts"]
    keys = {
        "reward": lambda each: each["reward"],
        "tokens": lambda each: each["num_tokens"],
        "duration": lambda each: each["finished_at"] - each["created_at"],
    }
    for name, key in keys.items():
        for order, sign in ((name, 1), (f"{name}_desc", -1)):
            found, cursor = await listed(api, order=order, limit=1)
            while cursor:
                more, cursor = await listed(api, order=order, limit=1, after=cursor)
                found += more
            expected = sorted(everything, key=lambda each: (key(each) is None, sign * (key(each) or 0)))
            assert found == [each["id"] for each in expected]


async def test_a_bulk_export_is_each_matching_rollouts_own(api):
    made = [await played(api, [user(image_part(noise_image(n % 2)))], metadata={"step": n // 4}) for n in range(6)]
    await api.turn(made[0], None, "Another root")
    await api.create(metadata={"step": 0})
    await api.finish(made[1], failed=True)
    query = {"metadata.step": 0, "messages": "true"}
    expected = [sample for at in (0, 2, 3) for sample in await api.samples(made[at], messages="true")]
    assert (await api.call("GET", "/samples", params=query))["samples"] == expected
    assert (await api.call("GET", "/samples?failed=true"))["samples"] == await api.samples(made[1])
    export = await api.call("GET", "/samples", params={"id": made[2:5], "media": "table"})
    assert export["media"].keys() == {sample["media"][0]["hash"] for sample in export["samples"]}
    assert (len(export["samples"]), len(export["media"])) == (3, 2)
    assert (await api.call("GET", "/samples?group=none"))["samples"] == []


@pytest.mark.parametrize("accept", ENCODINGS)
async def test_a_bulk_export_stays_whole_through_damage_and_deletes(api, tmp_path, accept):
    large = [user(image_part(noise_image(0, (1400, 1400))))]  # a few of these fill the sockets' buffers
    first = await played(api, large)
    for _ in range(5):
        await api.turn(first, None, large)
    damaged, cut, deleted, damaged_later, last = [await played(api) for _ in range(5)]
    lost_turn = (await api.turn(cut, None, "More"))["id"]
    folder = tmp_path / "data/rollouts"
    (folder / damaged).write_bytes(b"")
    (folder / cut).write_bytes((folder / cut).read_bytes()[:-1])

    async with api.http.get("/samples", headers={"Accept": accept}) as response:
        begun = await response.content.readexactly(1000)
        for rollout in (first, deleted):
            await api.delete(rollout)
        (folder / damaged_later).write_bytes(b"")
        export = ENCODINGS[accept](begun + await response.content.read())
    sent = [sample["rollout"] for sample in export["samples"] if sample]
    assert sent[-2:] == [cut, last] and set(sent[:-2]) == {first}
    assert len(export["samples"]) == (10 if "msgpack" in accept else len(sent))
    assert export["deleted_rollouts"] == [first, deleted]
    assert (export["damaged_rollouts"], export["damaged_turns"]) == ([damaged, damaged_later], [lost_turn])


async def test_a_bulk_delete_takes_the_matches_and_lets_turns_through(api, engine, tmp_path):
    for _ in range(300):
        await api.create(metadata={"step": 1})
    running, kept = await played(api, [user(image_part(noise_image(0)))], metadata={"step": 1}), await played(api)
    engine.hold()
    doomed = asyncio.create_task(api.turn(running, None, "Hi"))
    await engine.until_held(1)
    deleting = asyncio.create_task(api.call("DELETE", "/rollouts?metadata.step=1"))
    counts = set()
    while not deleting.done():
        counts.add(await api.metric("stored_rollouts"))
    assert await deleting == {"deleted": 301}
    assert any(1 < count < 302 for count in counts), "requests are served while it runs"
    with refused(404, "rollout_not_found"):
        await doomed
    assert (await listed(api))[0] == [kept] and len(stored_files(tmp_path / "data")) == 1


@pytest.mark.parametrize(
    ("method", "path", "param"),
    [
        ("DELETE", "/rollouts", None),
        ("DELETE", "/rollouts?grup=g", "grup"),
        ("DELETE", "/rollouts?group=g&limit=1", "limit"),
        ("DELETE", "/rollouts?group=g&label=main", "label"),
        ("DELETE", "/rollouts?finished=", "finished"),
        ("DELETE", "/rollouts?metadata=g", "metadata"),
        ("GET", "/samples?step=1", "step"),
        ("GET", "/samples?abandoned=maybe", "abandoned"),
        ("GET", "/rollouts?wait=1", "wait"),
        ("GET", "/rollouts?order=finished&wait=nan", "wait"),
        ("GET", "/rollouts?order=finished&after=1.5_2", "after"),
        ("GET", "/rollouts?order=reward&after=7", "after"),
        ("GET", "/rollouts?order=reward&after=--_7", "after"),
    ],
)
async def test_a_bad_query_is_refused_and_changes_nothing(api, method, path, param):
    rollout = await api.create(group="g")
    with refused(400, "invalid_request", param):
        await api.call(method, path)
    assert (await listed(api))[0] == [rollout]


async def test_a_group_size_needs_a_group(api):
    for options in ({"group_size": 2}, {"group": "g", "group_size": 0}):
        with refused(400, "invalid_request", "group_size"):
            await api.create(**options)
