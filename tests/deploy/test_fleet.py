"""Rollouts through a crash and a scale-up, with every replica a process of its own."""

import asyncio
from collections import Counter
from contextlib import ExitStack

from tests.deploy.fleet import KEY, front_door, replica_of
from tests.support.media import image_part, noise_image, user
from tests.support.served import assert_exact
from tests.support.service import QWEN, Refused, eventually, service_process

NUM_WORKERS = 18
NUM_TURNS = 4


class Workers:
    """They retry a retryable 503. Any other error, or a broken connection, fails the test."""

    def __init__(self, api):
        self.api = api
        self.acknowledged = {}
        self.num_retries = Counter()
        self.is_stopping = False

    async def work(self):
        while not self.is_stopping:
            rollout, parent = await self.api.create(), None
            self.acknowledged[rollout] = []
            for index in range(NUM_TURNS):
                parent = await self._turn(rollout, parent, index)
                self.acknowledged[rollout].append(parent["id"])
            await asyncio.sleep(0.2)

    async def _turn(self, rollout, parent, index):
        messages = [user(f"{rollout} step {index}", image_part(noise_image(index)))]
        while True:
            try:
                return await self.api.turn(rollout, parent, messages, headers={"Idempotency-Key": str(index)})
            except Refused as error:
                if (error.status, error.headers["x-should-retry"]) != (503, "true"):
                    raise
                self.num_retries[replica_of(rollout)] += 1
                await asyncio.sleep(float(error.headers["Retry-After"]))

    def finished_on(self):
        return {replica_of(rollout) for rollout, turns in self.acknowledged.items() if len(turns) == NUM_TURNS}


async def test_no_turn_is_lost_while_one_replica_is_killed_and_a_fourth_is_added(engine, tmp_path):
    engine.options.token_delay = 0.03
    async with front_door(tmp_path) as fleet:
        with ExitStack() as processes:

            def start(name):
                (tmp_path / name).mkdir(exist_ok=True)
                flags = ["--replica", name, "--host", fleet.host, "--port", fleet.port_of(name), "--api-key", KEY]
                process = service_process(tmp_path / name, QWEN, "--engine-url", engine.url, *flags, wait_for=None)
                popen = processes.enter_context(process).popen
                processes.callback(popen.kill)  # a drain would wait for the engine, which runs in this thread
                return popen

            replicas = {name: start(name) for name in ("r0", "r1", "r2")}
            for name in replicas:
                await fleet.until(name, "ready")

            workers = Workers(fleet.api)
            async with asyncio.timeout(600), asyncio.TaskGroup() as tasks:
                for _ in range(NUM_WORKERS):
                    tasks.create_task(workers.work())
                await eventually(lambda: workers.finished_on() == set(replicas))

                engine.hold()
                await engine.until_held(NUM_WORKERS)
                replicas["r1"].kill()
                engine.release()
                await fleet.until("r1", "down")
                start("r1")
                start("r3")
                await eventually(lambda: "r3" in workers.finished_on(), timeout=300)
                workers.is_stopping = True

            assert set(workers.num_retries) == {"r1"}
            by_tokens = {tuple(exchange.token_ids): exchange for exchange in engine.completed}
            for rollout, turns in workers.acknowledged.items():
                (sample,) = await fleet.api.samples(rollout)
                assert sample["turns"] == turns
                assert_exact(sample, by_tokens[tuple(sample["token_ids"])], engine)
