"""The byte budget: its bound, its fairness, and that it neither leaks nor deadlocks."""

import asyncio
import random
from contextlib import closing

import pytest

from turnbridge.budget import FREE, ByteBudget, Hold, Stage

MIB = 2**20


async def taking(budget, rollout, size, stage=Stage.ENGINE_ANSWER):
    hold = Hold(budget, rollout)
    task = asyncio.create_task(hold.take(size, stage))
    await asyncio.sleep(0)
    return hold, task


async def settle():
    for _ in range(4):
        await asyncio.sleep(0)


async def test_one_rollout_gets_an_eighth_and_its_neighbour_does_not_wait():
    budget = ByteBudget(256 * MIB)
    greedy = [await taking(budget, "greedy", MIB) for _ in range(100)]
    assert sum(task.done() for _, task in greedy) == 8
    assert (await taking(budget, "neighbour", MIB))[1].done()
    for _, task in greedy:
        task.cancel()


async def test_work_larger_than_the_budget_runs_alone_and_small_work_passes_it():
    budget = ByteBudget(256 * MIB)
    (first, begun), (_, waiting) = await taking(budget, "a", 1000 * MIB), await taking(budget, "b", 1000 * MIB)
    assert (begun.done(), waiting.done(), (await taking(budget, "c", MIB))[1].done()) == (True, False, True)
    first.release()
    await settle()
    assert waiting.done()


async def test_a_stalled_reader_of_a_huge_reply_holds_only_its_share():
    budget = ByteBudget(256 * MIB)
    await taking(budget, "stalled", 1000 * MIB, Stage.REPLY)
    assert (await taking(budget, "neighbour", 100 * MIB))[1].done()


async def test_work_nearer_its_end_goes_first():
    budget = ByteBudget(256 * MIB)
    first, _ = await taking(budget, "a", 1000 * MIB)
    _, request = await taking(budget, "b", 1000 * MIB, Stage.ENGINE_REQUEST)
    _, reply = await taking(budget, "c", 20 * MIB, Stage.REPLY)
    first.release()
    await settle()
    assert (request.done(), reply.done()) == (False, True)
    request.cancel()


async def test_within_a_stage_the_furthest_work_goes_first():
    budget, order = ByteBudget(256 * MIB), []
    first, _ = await taking(budget, "a", 1000 * MIB)

    async def work(progress):
        with closing(Hold(budget, str(progress))) as hold:
            await hold.take(1000 * MIB, Stage.ENGINE_ANSWER, progress)
            order.append(progress)

    waiting = asyncio.gather(*map(work, [5, 900, 0, 70]))
    await settle()
    first.release()
    await waiting
    assert order == [900, 70, 5, 0]


@pytest.mark.parametrize("seed", range(10))
async def test_random_work_stays_within_the_bound_ends_and_leaves_nothing_held(seed):
    source, budget, counted = random.Random(seed), ByteBudget(64 * MIB), {}

    async def work(number):
        with closing(Hold(budget, f"rollout {source.randrange(12)}")) as hold:
            for stage in source.choices(list(Stage), k=3):
                await hold.take(size := int(FREE * 2 ** source.uniform(-1, 6.5)), stage)
                counted[number] = size * (size > FREE)
                try:
                    assert sum(counted.values()) <= budget.num_held <= 64 * MIB
                    await settle()
                finally:
                    del counted[number]

    tasks = [asyncio.create_task(work(number)) for number in range(300)]
    for task in source.sample(tasks, 100):
        await asyncio.sleep(0)
        task.cancel()
    ends = await asyncio.wait_for(asyncio.gather(*tasks, return_exceptions=True), 30)
    assert not any(isinstance(end, Exception) for end in ends)
    assert (budget.num_held, budget.small.shares, budget.large.shares) == (0, {}, {})
