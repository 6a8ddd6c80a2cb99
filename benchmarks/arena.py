"""A service under a memory cap, with a neighbour and a probe that show what one load costs everyone else."""

import asyncio
import math
import resource
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, asynccontextmanager

import aiohttp
import msgspec

from benchmarks import neighbour, pinger, servers
from benchmarks.engine import fake_engine
from benchmarks.processes import Meter, new_session, timing
from benchmarks.report import ms, size, verdict
from tests.support.service import QWEN, service_process

MEMORY_CAP = 2 * 2**30
"""On the service's data segment, which also counts thread stacks and pages that were never touched."""
COLUMNS = ["load", "answers", "lasts", "slowest neighbour", "slowest `/healthz`", "peak resident", "stored", "targets"]
_KEY = "operator"


class Scenario(msgspec.Struct, frozen=True):
    """A target of None is reported and not judged."""

    title: str
    play: Callable[["Arena"], Awaitable[None]]
    """Prepares, and then sends its load inside `async with arena.measuring()`."""
    wait: float | None = 0.5
    health: float | None = 0.1
    memory: float | None = 1e9
    disk: float | None = None
    answers: tuple[object, ...] | None = None
    """The statuses that its requests may get."""
    flags: tuple[str, ...] = ()
    descriptors: int | None = None
    """A hard limit for the service."""


class Arena:
    def __init__(self, engine, process, http, folder):
        self.engine, self.url, self.http, self.folder = engine, process.url, http, folder
        self.server = servers.Turnbridge(process.url, process.popen.pid, http, folder, 0)
        """With the operator's key."""
        self.answers = Counter()
        self.remark = ""
        """Stands after the answers."""
        self.seconds = self.wait = self.health = self.memory = self.disk = None
        self._meter = Meter(process.popen.pid)

    async def send(self, method, path, body=None, headers=None):
        """As the operator. Reads the reply without keeping it, and counts and returns its status."""
        data = body if body is None or isinstance(body, bytes) else msgspec.json.encode(body)
        if data and len(data) > 2**20:
            data, headers = _in_pieces(data), {"Content-Length": str(len(data)), **(headers or {})}
        try:
            async with self.http.request(method, self.url + path, data=data, headers=headers) as response:
                async for _ in response.content.iter_any():
                    pass
                answer = response.status
        except aiohttp.ClientError:
            answer = "broken"
        self.answers[answer] += 1
        return answer

    async def sandboxed(self, rollout, body, path="/v1/chat/completions", headers=None):
        """`send` with only the rollout's key."""
        return await self.send("POST", path, body, {"Authorization": f"Bearer {rollout.api_key}", **(headers or {})})

    @asynccontextmanager
    async def measuring(self, *, with_neighbour=True):
        """Go without the neighbour while the engine holds all replies."""
        key = (await self.server.open_one()).api_key
        with ExitStack() as stack:
            pings = stack.enter_context(timing(pinger.__file__, self.url))
            turns = stack.enter_context(timing(neighbour.__file__, self.url, key)) if with_neighbour else []
            await asyncio.sleep(1)
            self.answers.clear()
            self._meter.take_peak_resident()
            before, started = self.server.stored_bytes(), time.monotonic()
            yield
            ended = time.monotonic()
            await asyncio.sleep(1)  # for the requests that waited
        self.seconds, self.memory = ended - started, self._meter.take_peak_resident()
        self.disk = self.server.stored_bytes() - before
        self.health = _slowest(pings, started, ended)
        self.wait = _slowest(turns, started, ended) if with_neighbour else None


async def _in_pieces(data):
    """Many senders then share one copy of a large body."""
    for at in range(0, len(data), 2**18):
        yield memoryview(data)[at : at + 2**18]


def _slowest(times, started, ended):
    if not times or sum(times[-1]) < ended:  # the last request was never answered
        return math.inf
    return max((took for asked, took in times if asked < ended and asked + took > started), default=0)


async def run(scenario, memory_cap=MEMORY_CAP):
    """Its row of `COLUMNS`, from a service and an engine of its own."""

    def set_limits():
        resource.setrlimit(resource.RLIMIT_DATA, (memory_cap, memory_cap))
        if scenario.descriptors:
            resource.setrlimit(resource.RLIMIT_NOFILE, (scenario.descriptors, scenario.descriptors))

    async with fake_engine(QWEN) as engine, new_session() as http:
        http.headers["Authorization"] = f"Bearer {_KEY}"
        flags = (*engine.flags, "--api-key", _KEY, *scenario.flags)
        with servers.data_folder() as folder, service_process(folder, QWEN, *flags, preexec_fn=set_limits) as process:
            arena = Arena(engine, process, http, folder)
            try:
                await scenario.play(arena)
            finally:
                process.popen.kill()
    return _row(scenario, arena)


def _row(scenario, arena):
    figures = {name: (getattr(arena, name), getattr(scenario, name)) for name in ("wait", "health", "memory", "disk")}
    missed = [name for name, (got, most) in figures.items() if None not in (got, most) and got >= most]
    if scenario.answers and not arena.answers.keys() <= set(scenario.answers):
        missed.append("answers")
    answers = ", ".join(f"{count:,} x {answer}" for answer, count in sorted(arena.answers.items(), key=str))
    answers += arena.remark and f", {arena.remark}"
    times = ["" if took is None else "failed" if took == math.inf else ms(took) for took in (arena.wait, arena.health)]
    judged = verdict(not missed) + (f": {', '.join(missed)}" if missed else "")
    return [scenario.title, answers, f"{arena.seconds:.1f} s", *times, size(arena.memory), size(arena.disk), judged]
