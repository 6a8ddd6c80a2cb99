"""Rollout workers that retry as real ones should, and the checks on what they were told."""

import asyncio
import random
from collections import Counter

import aiohttp
import numpy as np

from tests.chaos.rig import ROUTING, weights_of
from tests.support.fake_engine import logprobs
from tests.support.media import image_part, noise_image, user
from tests.support.service import Refused, routing_of

SHARED_IMAGES = [image_part(noise_image(seed, (16, 16))) for seed in range(8)]


class Worker:
    """One rollout. `acknowledged` holds every turn that got a 2xx."""

    def __init__(self, api, seed, retries: Counter):
        self.rollout = None
        self.acknowledged = {}
        self._api, self._rng, self._retries = api, random.Random(seed), retries

    async def _until_done(self, call):
        while True:
            try:
                return await call()
            except Refused as error:
                if error.code not in ("engine_unavailable", "storage_full") and "answered 500" not in error.message:
                    raise
                self._retries[error.code] += 1
            except (aiohttp.ClientError, TimeoutError):
                self._retries["connection"] += 1
            await asyncio.sleep(random.uniform(0.3, 1.5))

    async def play(self, num_turns, permits=None):
        """With the semaphore `permits`, each turn waits for one and keeps it."""
        rng, api, parent = self._rng, self._api, None
        self.rollout = await self._until_done(api.create)
        for number in range(num_turns):
            if permits:
                await permits.acquire()
            if self.acknowledged and rng.random() < 0.2:
                parent = rng.choice(list(self.acknowledged))
            picture = rng.choice([*SHARED_IMAGES[:: rng.randrange(1, 9)], None]) or image_part(
                noise_image(rng.randrange(2**31), (16, 16))
            )
            await self._take(rng.choice([api.turn, api.turn, api.streamed_turn]), parent, number, picture)
            parent = list(self.acknowledged)[-1]

    async def _take(self, take, parent, number, picture):
        tail, key = [user(f"Step {number} of {self.rollout}", picture)], {"Idempotency-Key": str(number)}
        if self._rng.random() < 0.1:  # hang up early, as a worker with a short timeout does
            hasty = asyncio.create_task(self._until_done(lambda: take(self.rollout, parent, tail, headers=key)))
            await asyncio.wait([hasty], timeout=self._rng.uniform(0, 0.2))
            if not hasty.cancel():
                hasty.result()
        turn = await self._until_done(lambda: take(self.rollout, parent, tail, headers=key))
        self.acknowledged[turn["id"]] = turn

    async def verify(self, record):
        """Returns how many of its replies span a weight update."""
        stored = [turn["id"] for turn in (await self._api.tree(self.rollout))["turns"]]
        assert stored == list(self.acknowledged), "a turn was lost, or is there twice"
        num_trained = 0
        for sample in await self._api.samples(self.rollout):
            ids, turns = sample["token_ids"], [self.acknowledged[turn_id] for turn_id in sample["turns"]]
            assert ids == [token for turn in turns for token in turn["token_ids"]]
            spans = sample["weight_versions"]
            versions = {at: span["version"] for span in spans for at in range(span["start"], span["end"])}
            assert list(versions) == np.flatnonzero(sample["sampled"]).tolist()
            for at, version in versions.items():
                assert weights_of(version) in record[hash(tuple(ids[: at + 1]))], "a token came from other weights"
            assert sample["logprobs"] == np.where(sample["sampled"], logprobs(0, ids), 0).tolist()
            assert np.array_equal(routing_of(sample), ROUTING.rows(0, ids[:-1]))
            assert all(item["url"].startswith("data:image/png") for item in sample["media"])
            num_trained += sum(sample["mask"])
        assert num_trained == sum(sum(turn["sampled"]) for turn in self.acknowledged.values())
        return sum(len(turn["weight_versions"]) > 1 for turn in self.acknowledged.values())
