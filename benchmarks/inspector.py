"""The Inspector's queries on a large data folder: what they cost, and what they cost a neighbour's turns."""

import asyncio
import time

from benchmarks import arena as arenas
from benchmarks.report import Table, ms
from tests.inspector.rollouts import insert, training_run

_OVERVIEW = "/overview?by=metadata.step"
_PAGE = "/rollouts?limit=50&cursors=true"
_QUERIES = [
    ("none", None, 0),
    ("the newest page", f"{_PAGE}&order=newest", 1),
    ("a page by tokens", f"{_PAGE}&order=tokens_desc", 1),
    ("a page of one step by reward", f"{_PAGE}&order=reward&metadata.step=7", 1),
    ("the overview of one step", "/overview?by=group&metadata.step=7", 1),
    ("the overview of all", _OVERVIEW, 1),
    ("the same, 8 at once", _OVERVIEW, 8),
]
_SECONDS = 3


async def inspector(num_rollouts=100_000):
    rows = []

    async def keep_asking(arena, path):
        until, times = time.monotonic() + _SECONDS, []
        while (started := time.monotonic()) < until:
            await arena.server.send("GET", path)
            times.append(time.monotonic() - started)
        return times

    async def play(arena):
        insert(arena.folder / "data", training_run(num_rollouts))
        for title, path, callers in _QUERIES:
            cpu = path and await arena.server.meter.cpu_of(arena.server.send("GET", path))
            async with arena.measuring():
                asking = (keep_asking(arena, path) for _ in range(callers))
                _, *each = await asyncio.gather(asyncio.sleep(_SECONDS), *asking)
            times = sorted(took for own in each for took in own)
            costs = [ms(cpu), ms(times[len(times) // 2])] if path else ["", ""]
            rows.append([title, *costs, ms(arena.wait), ms(arena.health)])

    await arenas.run(arenas.Scenario("", play))
    columns = ["query", "CPU of one", "median answer", "slowest neighbour", "slowest `/healthz`"]
    return [Table("inspector", f"{num_rollouts:,} rollouts", columns, rows)]
