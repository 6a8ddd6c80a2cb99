"""The service as a process on a small disk, a fake engine, and the faults that can befall them."""

import asyncio
import resource
import socket
from collections import Counter
from contextlib import asynccontextmanager

from tests.support.fake_engine import Abort, Drop, FakeEngine, Routing, Status
from tests.support.service import QWEN, Api, ServiceProcess
from tests.support.small_disk import small_disk


class Rig:
    def __init__(self, folder, engine, disk, rng):
        self.engine, self.disk, self.rng = engine, disk, rng
        self.faults = Counter()
        self.process = None
        self.api = None
        self._folder = folder
        self._seen = {}
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]

    async def start_service(self):
        args = [QWEN, "--engine-url", self.engine.url, "--data-dir", self._folder / "data", "--port", self.port]
        log = self._folder / f"service-{self.faults['kill']}.log"
        self.process = ServiceProcess([*args, "--min-free-bytes", "1MiB"], log, self.disk.command)
        await asyncio.to_thread(self.process.wait_until)

    def engine_saw(self):
        """The engine's own record: the weight versions of its answers, by the hash of their tokens."""
        for exchange in self.engine.completed:
            if exchange.finish_reason in ("stop", "length"):
                self._seen.setdefault(hash(tuple(exchange.token_ids)), set()).add(exchange.versions[-1])
        self.engine.exchanges.clear()
        return self._seen

    def forget(self):
        self.engine_saw().clear()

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

    async def _restart_engine(self):
        await self.engine.stop()
        await asyncio.sleep(self.rng.uniform(0, 1))
        await self.engine.start()

    async def _pause(self):
        await self.engine.pause(("abort", "keep", "wait")[self.faults["pause"] % 3])
        self.engine.set_weight_version(str(self.faults["pause"]))
        await asyncio.sleep(self.rng.uniform(0.1, 0.6))
        self.engine.resume()

    async def _drop(self):
        kinds = [Drop(), Drop(after=2), Abort(after=3), Status(500)]
        self.engine.fail(*self.rng.choices(kinds, k=40))

    async def _empty_media_cache(self):
        self.engine.clear_media_cache()

    async def _fill_disk(self):
        self.disk.fill()
        await asyncio.sleep(self.rng.uniform(0.5, 1.5))
        self.disk.empty()


FAULTS = ["kill", "restart_engine", "pause", "pause", "pause", "drop", "empty_media_cache", "fill_disk"]


@asynccontextmanager
async def rig(folder, rng, **engine_options):
    # The workers and the fake engine share this process, with over a thousand sockets between them.
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with small_disk(folder / "data", "128m") as disk:
        async with FakeEngine(QWEN, routing=Routing(4, 2, 64), seed=rng.randrange(2**31), **engine_options) as engine:
            made = Rig(folder, engine, disk, rng)
            try:
                await made.start_service()
                async with Api(made.process.url) as made.api:
                    yield made
            finally:
                await asyncio.to_thread(made.process.stop)
