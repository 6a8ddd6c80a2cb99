"""Where HAProxy puts a new rollout."""

import asyncio
import json
import random
from collections import Counter
from contextlib import suppress

from tests.deploy.fleet import front_door, replica_of
from tests.support.fake_engine import FakeEngine
from tests.support.served import WEATHER, refused
from tests.support.service import QWEN, Refused

ALPHABET = 'ab0u "\\/{}[]:,\n\t\x00é组\ud7ff😀'


async def placed(api, count, **options):
    return Counter(map(replica_of, await asyncio.gather(*(api.create(**options) for _ in range(count)))))


async def test_a_burst_of_rollouts_evens_out_the_turns_in_flight(fleet, engine):
    busy = (await fleet.api.call("POST", "/replicas/r1/rollouts"))["id"]
    engine.hold()
    turns = asyncio.gather(*(fleet.api.turn(busy, None, f"Turn {index}") for index in range(12)))
    await engine.until_held(12)

    assert Counter([replica_of(await fleet.api.create()) for _ in range(20)]) == {"r0": 10, "r2": 10}
    more = await placed(fleet.api, 60)
    assert min(more[name] for name in ("r0", "r1", "r2")) >= 10

    engine.release()
    await turns


async def test_groups_that_are_created_at_once_stay_whole_and_spread_evenly(fleet, engine):
    groups = await asyncio.gather(*(placed(fleet.api, 8, group=f"task-{index}") for index in range(9)))
    assert all(len(group) == 1 for group in groups)
    assert min(sum(groups, Counter())[name] for name in ("r0", "r1", "r2")) >= 16

    await fleet.start("r3", engine)
    assert [await placed(fleet.api, 8, group=f"task-{index}") for index in range(9)] == groups
    assert replica_of(await fleet.api.create(group="task-9")) == "r3"


def spell(rng, group):
    """One of the many bodies that name this group."""

    def text():
        return "".join(rng.choices(ALPHABET, k=rng.randrange(12)))

    deep = {"group": text()}
    for _ in range(rng.randrange(40)):
        deep = rng.choice([{"group": deep}, [text(), "group", deep]])
    tool = {"type": "function", "function": WEATHER["function"] | {"description": text() + '"group":"x"'}}
    fields = [("group", group), ("metadata", {"group": text(), text(): deep}), ("tools", [tool]), ("adapter", None)]
    rng.shuffle(fields)
    fields.insert(0, ("cache_salt", "group"))
    body = json.dumps(dict(fields), ensure_ascii=rng.random() < 0.5, indent=rng.choice([None, 1, "\t"]))
    return rng.choice([body, body.replace("/", "\\/"), "\ufeff" + body]).encode()


async def test_a_group_is_one_group_however_its_body_is_spelled(fleet):
    rng = random.Random(0)
    for index in range(20):
        group = "".join(rng.choices(ALPHABET, k=8)) + str(index)
        made = [await fleet.api.call("POST", "/rollouts", data=spell(rng, group)) for _ in range(8)]
        assert len({replica_of(each["id"]) for each in made}) == 1, group


async def test_a_nested_or_null_group_is_no_group(fleet):
    assert len(await placed(fleet.api, 12, metadata={"group": "a"}, group=None, cache_salt="a")) == 3


async def test_a_group_is_found_after_a_long_tool_list_that_arrives_slowly(fleet):
    tools = [WEATHER | {"function": WEATHER["function"] | {"name": f"tool_{index}"}} for index in range(5000)]
    body = json.dumps({"tools": tools, "group": "late"}).encode()
    assert len(body) > 900_000

    async def pieces():
        for at in range(0, len(body), 200_000):
            yield body[at : at + 200_000]
            await asyncio.sleep(0.01)

    home = replica_of(await fleet.api.create(group="late"))
    for data in (body, pieces()):
        assert replica_of((await fleet.api.call("POST", "/rollouts", data=data, expect100=True))["id"]) == home


async def test_bodies_that_the_proxy_cannot_read_are_left_to_the_replica(fleet):
    await fleet.api.create(metadata={"notes": "x" * 3_000_000}, group="beyond the buffer")
    await fleet.api.call("POST", "/rollouts", {"group": "compressed"}, compress="gzip")
    await fleet.api.call("POST", "/rollouts", data=b'{"group":"\\ud83d"}')
    for body in (b'{"group":"open', b'{"group":"\\', b'{"group":7}', b'"group"', b'{]]"group"'):
        with refused(400, "invalid_request"):
            await fleet.api.call("POST", "/rollouts", data=body)


async def test_a_group_moves_when_its_replica_is_not_ready(engine, tmp_path):
    async with FakeEngine(QWEN) as failing, front_door(tmp_path) as fleet:
        await fleet.start("r0", failing)
        assert await placed(fleet.api, 2, group="g") == {"r0": 2}
        await fleet.start("r1", engine)
        await failing.stop()
        await fleet.until("r0", "not_ready")
        assert await placed(fleet.api, 4, group="g") + await placed(fleet.api, 4) == {"r1": 8}


async def test_a_replica_that_has_just_died_costs_no_rollout(fleet):
    await fleet.stop("r1")
    assert set(await placed(fleet.api, 12)) == {"r0", "r2"}


async def test_a_replica_that_has_just_begun_to_drain_costs_no_rollout(fleet, engine):
    (await fleet.start("r3", engine)).bridge.is_draining = True
    assert set(await placed(fleet.api, 12)) == {"r0", "r1", "r2"}


async def test_a_replica_with_a_full_disk_does_not_attract_every_rollout(fleet, engine):
    await fleet.start("r3", engine, min_free_bytes="1EiB")
    made = []
    for _ in range(20):
        with suppress(Refused):
            made.append(await fleet.api.create())
    assert 17 <= len(made) < 20
