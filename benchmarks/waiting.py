"""Thousands of rollouts at once on an engine that keeps them waiting."""

import asyncio
import time

import numpy as np

from benchmarks import pinger, servers
from benchmarks.engine import fake_engine
from benchmarks.processes import timing
from benchmarks.report import Table, ms, size, verdict
from benchmarks.workloads import Player, Workload
from tests.support.service import QWEN

MEMORY_TARGET = 1e9
HEALTH_TARGET = 0.05
_PHASES = ("all arrive at once", "all wait", "all are answered at once")


async def waiting(num_rollouts=4096, seconds=5):
    workload = Workload(num_turns=1, num_rollouts=num_rollouts)
    async with fake_engine(QWEN) as engine, servers.turnbridge(engine) as server:
        player = Player(server, engine)
        await player.warm_up(workload)
        harnesses, marks = await player.open(workload), []

        def mark():
            marks.append((time.monotonic(), server.meter.take_peak_resident()))

        await engine.post("/fake/hold")
        with timing(pinger.__file__, server.url) as pings:
            await asyncio.sleep(0.5)
            mark()
            turns = asyncio.create_task(player.play(workload, harnesses, concurrency=num_rollouts))
            while await engine.num_held() < num_rollouts and not turns.done():
                await asyncio.sleep(0.1)
            mark()
            await asyncio.sleep(seconds)
            mark()
            await engine.post("/fake/release")
            await turns
            mark()
    rows = [_row(phase, start, end, peak, pings) for phase, (start, _), (end, peak) in zip(_PHASES, marks, marks[1:])]  # noqa: B905
    columns = ["phase", "lasts", "peak resident", "under 1 GB", "`/healthz` p99", "under 50 ms", "`/healthz` slowest"]
    return [Table("waiting", f"{num_rollouts:,} rollouts", columns, rows)]


def _row(phase, start, end, peak, pings):
    times = [took for asked, took in pings if asked < end and asked + took > start] or [0]
    p99 = np.percentile(times, 99)
    memory, health = [size(peak), verdict(peak < MEMORY_TARGET)], [ms(p99), verdict(p99 < HEALTH_TARGET)]
    return [phase, f"{end - start:.1f} s", *memory, *health, ms(max(times))]
