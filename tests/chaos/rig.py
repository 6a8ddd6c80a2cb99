"""The service as a process on a small disk, two fake engines, and the faults that can befall them."""

import asyncio
import resource
import socket
from collections import Counter, defaultdict
from contextlib import asynccontextmanager

import pytest

from tests.support.fake_engine import Abort, Drop, FakeEngine, Routing, Status
from tests.support.service import QWEN, Api, Refused, ServiceProcess
from tests.support.small_disk import small_disk

ROUTING = Routing(4, 2, 64)


def weights_of(version):
    return f"/step-{version}"


class Rig:
    def __init__(self, folder, engines, disk, rng):
        self.engines, self.disk, self.rng = engines, disk, rng
        self.version = 0
        self.faults = Counter()
        self.process = None
        self.api = None
        self._folder = folder
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]

    async def start_service(self):
        args = [QWEN, "--engine-url", ",".join(engine.url for engine in self.engines)]
        args += ["--data-dir", self._folder / "data", "--port", self.port]
        log = self._folder / f"service-{self.faults['kill']}.log"
        self.process = ServiceProcess([*args, "--min-free-bytes", "1MiB"], log, self.disk.command)
        await asyncio.to_thread(self.process.wait_until)

    def take_record(self):
        """Which weights really sampled each token that an engine delivered, by the hash of the tokens up to it."""
        record = defaultdict(set)
        for engine in self.engines:
            for exchange in engine.completed:
                token_ids = tuple(exchange.token_ids)
                for end, weights in enumerate(exchange.weights, len(exchange.prompt) + 1):
                    record[hash(token_ids[:end])].add(weights)
            engine.exchanges.clear()
        return record

    def errors_logged(self):
        lines = (line for log in self._folder.glob("service-*.log") for line in log.read_text().splitlines())
        return [line for line in lines if '"level":"error"' in line]

    async def suffer(self, fault):
        self.faults[fault] += 1
        await getattr(self, f"_{fault}")()

    async def _kill(self):
        self.process.popen.kill()
        await asyncio.to_thread(self.process.popen.wait)
        await self.start_service()

    def _some_engines(self):
        """With one, turns move to the other. With both, they have to wait."""
        return self.rng.sample(self.engines, self.rng.choice([1, 2]))

    async def _linger(self):
        """Long enough for the service to find a wrong engine, and to sample from it if it would."""
        await asyncio.sleep(self.rng.uniform(1.5, 3))

    async def _load(self):
        self.version += 1
        await self.api.set_policy(self.version, path=weights_of(self.version))

    async def _restart_engine(self):
        """It comes back with the base weights."""
        engines = self._some_engines()
        await asyncio.gather(*(engine.stop() for engine in engines))
        await asyncio.sleep(self.rng.uniform(0, 1))
        await asyncio.gather(*(engine.start() for engine in engines))
        await self._linger()
        await self.api.set_policy(self.version, path=weights_of(self.version))

    async def _fail_load(self):
        """A careless trainer then resumes the half-loaded engine."""
        engines = self._some_engines()
        for engine in engines:
            engine.failing_paths.add(weights_of(self.version + 1))
        with pytest.raises(Refused, match="engine_error"):
            await self._load()
        for engine in engines:
            engine.resume()
        await self._linger()
        await self._load()

    async def _lose_engine(self):
        """It is cut off, misses an update, and comes back with the weights that it had."""
        engine, version = self.rng.choice(self.engines), self.version
        await engine.stop()
        await self._linger()
        await self._load()
        engine.weights = weights_of(version)
        engine.set_weight_version(str(version))
        await engine.start()
        await self._linger()
        await self._load()

    async def _pause(self):
        """The trainer moves the weights itself. It names them to vLLM and to the service by turns."""
        self.version += 1
        mode, tells_vllm = ("abort", "keep", "wait")[self.faults["pause"] % 3], self.faults["pause"] % 2
        await asyncio.gather(*(engine.pause(mode) for engine in self.engines))
        for engine in self.engines:
            engine.weights = weights_of(self.version)
            if tells_vllm:
                engine.set_weight_version(str(self.version))
        if not tells_vllm:
            await self.api.set_policy(self.version)
        await asyncio.sleep(self.rng.uniform(0.1, 0.6))
        for engine in self.engines:
            engine.resume()

    async def _drop(self):
        kinds = [Drop(), Drop(after=2), Abort(after=3), Status(500)]
        for engine in self.engines:
            engine.fail(*self.rng.choices(kinds, k=20))

    async def _empty_media_cache(self):
        for engine in self.engines:
            engine.clear_media_cache()

    async def _fill_disk(self):
        self.disk.fill()
        await asyncio.sleep(self.rng.uniform(0.5, 1.5))
        self.disk.empty()


FAULTS = ["kill", "restart_engine", "pause", "pause", "pause", "drop", "empty_media_cache", "fill_disk"]
FAULTS += ["load", "fail_load", "lose_engine"]


@asynccontextmanager
async def rig(folder, rng, **engine_options):
    # The workers and the fake engines share this process, with over a thousand sockets between them.
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with small_disk(folder / "data", "128m") as disk:
        first, second = (FakeEngine(QWEN, routing=ROUTING, seed=rng.randrange(2**31), **engine_options) for _ in "12")
        async with first, second:
            made = Rig(folder, [first, second], disk, rng)
            try:
                await made.start_service()
                async with Api(made.process.url) as made.api:
                    await made.api.set_policy(0, path=weights_of(0))
                    yield made
            finally:
                await asyncio.to_thread(made.process.stop)
