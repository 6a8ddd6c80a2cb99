"""The chaos run and the memory soak."""

import asyncio
import random
from collections import Counter

from tests.chaos.rig import FAULTS, rig
from tests.chaos.workers import Worker
from tests.support.service import memory_of
from tests.support.small_disk import stored_files

NUM_ROLLOUTS = 512


async def chaos(folder, seed, num_rounds, num_turns):
    """In each round every fault strikes while 512 rollouts run. Then all is verified and deleted."""
    rng, retries, totals = random.Random(seed), Counter(), Counter()
    async with rig(folder, rng, reply_tokens=12, token_delay=0.03, tokens_per_chunk=3) as stage:
        for _ in range(num_rounds):
            workers = [Worker(stage.api, rng.random(), retries) for _ in range(NUM_ROLLOUTS)]
            permits = asyncio.Semaphore(NUM_ROLLOUTS)
            async with asyncio.timeout(900), asyncio.TaskGroup() as group:
                group.create_task(_strike(stage, workers, NUM_ROLLOUTS * num_turns, permits, totals))
                for worker in workers:
                    group.create_task(worker.play(num_turns, permits))
            record = stage.take_record()
            for worker in workers:
                totals["replies across weight versions"] += await worker.verify(record)
                totals["turns"] += len(worker.acknowledged)
            await _delete_everything(stage)
        assert stage.errors_logged() == []
    return {**totals, "faults": dict(stage.faults), "retries by callers": dict(retries)}


async def _strike(stage, workers, num_turns, permits, totals):
    """Turns are let through a share for each fault, so that all strike under load however long one of them lasts."""
    share = (num_turns - NUM_ROLLOUTS) // (len(FAULTS) + 1)
    for number, fault in enumerate(stage.rng.sample(FAULTS, len(FAULTS)), 1):
        for _ in range(share):
            permits.release()
        while sum(len(worker.acknowledged) for worker in workers) < share * number:
            await asyncio.sleep(0.02)
        totals["faults under load"] += sum(len(worker.acknowledged) for worker in workers) < num_turns
        await stage.suffer(fault)
    for _ in range(num_turns):
        permits.release()


async def _delete_everything(stage):
    """A kill can also leave an empty rollout whose creator never heard of it."""
    while page := (await stage.api.call("GET", "/rollouts"))["rollouts"]:
        await asyncio.gather(*(stage.api.delete(rollout["id"]) for rollout in page))
    assert stored_files(stage.disk.view) == []
    assert await stage.api.metric("stored_bytes") == 0


async def soak(folder, seed, num_turns):
    """The service's resident bytes after each round of 512 rollouts of 10 turns, by the turns so far."""
    rng, memory, done = random.Random(seed), {}, 0
    async with rig(folder, rng, record=False) as stage:
        while done < num_turns:
            workers = [Worker(stage.api, rng.random(), Counter()) for _ in range(NUM_ROLLOUTS)]
            await asyncio.gather(*(worker.play(10) for worker in workers))
            done += sum(len(worker.acknowledged) for worker in workers)
            memory[done] = memory_of(stage.process.popen.pid)
            await _delete_everything(stage)
    return memory
