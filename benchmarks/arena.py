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

from benchmarks import neighbour, servers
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
    context: int = 2**20
    """The model's context length."""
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
        self.wait_cpu = self.health_cpu = None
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
            watcher = neighbour.__file__, self.url, str(self._meter.clock)
            pings = stack.enter_context(timing(*watcher))
            turns = stack.enter_context(timing(*watcher, key)) if with_neighbour else None
            await asyncio.sleep(1)
            self.answers.clear()
            self._meter.take_peak_resident()
            before, started = self.server.stored_bytes(), time.monotonic()
            yield
            ended = time.monotonic()
            await asyncio.sleep(1)  # for the requests that waited
        self.seconds, self.memory = ended - started, self._meter.take_peak_resident()
        self.disk = self.server.stored_bytes() - before
        self.health, self.health_cpu = _slowest(pings, started, ended)
        self.wait, self.wait_cpu = _slowest(turns, started, ended) if with_neighbour else (None, None)


async def _in_pieces(data):
    """Many senders then share one copy of a large body."""
    for at in range(0, len(data), 2**18):
        yield memoryview(data)[at : at + 2**18]


def _slowest(times, started, ended):
    """The longest wait, and the most CPU time that the service spent during one."""
    if not times or sum(times[-1][:2]) < ended:  # the last request was never answered
        return math.inf, math.inf
    during = [(took, cpu) for asked, took, cpu in times if asked < ended and asked + took > started] or [(0, 0)]
    return tuple(map(max, zip(*during, strict=True)))


def _wait(took, cpu):
    return "" if took is None else "failed" if took == math.inf else f"{ms(took)} ({ms(cpu)})"


async def run(scenario, memory_cap=MEMORY_CAP):
    """Its row of `COLUMNS`, from a service and an engine of its own."""

    def set_limits():
        resource.setrlimit(resource.RLIMIT_DATA, (memory_cap, memory_cap))
        if scenario.descriptors:
            resource.setrlimit(resource.RLIMIT_NOFILE, (scenario.descriptors, scenario.descriptors))

    async with fake_engine(QWEN, max_model_len=scenario.context) as engine, new_session() as http:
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
    times = _wait(arena.wait, arena.wait_cpu), _wait(arena.health, arena.health_cpu)
    judged = verdict(not missed) + (f": {', '.join(missed)}" if missed else "")
    return [scenario.title, answers, f"{arena.seconds:.1f} s", *times, size(arena.memory), size(arena.disk), judged]
