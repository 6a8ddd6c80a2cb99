"""Rollouts that share a group and a seed differ from each other, and a run repeats."""

import pytest

from tests.support.media import user
from tests.support.service import service


async def reply_of(api, rollout):
    return tuple((await api.turn(rollout, None, "Hi"))["token_ids"])


@pytest.mark.parametrize("between", ["nothing", "delete", "restart"])
async def test_a_group_with_one_seed_differs_and_repeats(engine, tmp_path, between):
    async def run(folder):
        replies = []
        for count in (2, 1) if between == "restart" else (3,):
            async with service(engine.url, folder) as api:
                for _ in range(count):
                    rollout = await api.create(group="g", sampling={"seed": 5})
                    replies.append(await reply_of(api, rollout))
                    if between == "delete":
                        await api.delete(rollout)
        return replies

    first = await run(tmp_path / "first")
    assert len(set(first)) == 3
    assert await run(tmp_path / "second") == first


async def test_a_seed_that_is_a_rollouts_own_does_not_depend_on_the_order_of_creation(api):
    grouped = [await reply_of(api, await api.create(group="g", sampling={"seed": seed})) for seed in (1, 2)]
    assert [await reply_of(api, await api.create(sampling={"seed": seed})) for seed in (2, 1)] == grouped[::-1]


async def test_a_harnesss_one_seed_differs_over_a_group(api, engine):
    for group in ("a", "a", "b", "b"):
        rollout = await api.create(group=group, harness_sampling=True)
        await api.call("POST", f"/rollouts/{rollout}/v1/chat/completions", {"messages": [user("Hi")], "seed": 42})
    seeds = [exchange.params["seed"] for exchange in engine.completed]
    assert seeds[0] != seeds[1]
    assert seeds[:2] == seeds[2:]
