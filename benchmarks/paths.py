"""Every other path, on a small input and on one ten times as large."""

import asyncio
import io
import statistics
import time
import timeit

import msgspec
from PIL import Image

from benchmarks import inputs, servers
from benchmarks.engine import fake_engine
from benchmarks.harnesses import DIALECTS
from benchmarks.processes import require
from benchmarks.report import Table, ms
from benchmarks.workloads import Player, Workload
from tests.support.service import OMNI, QWEN
from turnbridge.client import user

_BRIEF = Workload(num_turns=4, num_rollouts=8)
JSON = {"Accept": "application/json"}
COLUMNS = ["path", "input", "small", "large", "growth"]


def table_row(path, sizes, small, large):
    return [path, sizes, ms(small), ms(large), f"{large / small:.1f}x"]


async def median_cpu(server, work, repeats=5):
    return statistics.median([await server.meter.cpu_of(work()) for _ in range(repeats)])


async def paths(depth=15, brief=_BRIEF):
    """`depth` is the number of turns in the small history."""
    async with fake_engine(QWEN) as engine:
        with servers.data_folder() as folder:
            async with servers.turnbridge_in(folder, engine) as server:
                players = [Player(server, engine, name, first_step=10_000 * n) for n, name in enumerate(DIALECTS, 1)]
                rows = [row for player in players async for row in _turns(player, brief)]
                grown = {player: await _histories(player, depth, rows) for player in players}
                rows += [row async for row in _exports(players[0], grown[players[0]], depth)]
            async with servers.turnbridge_in(folder, engine) as server:
                rows += [await _after_restart(player, server, harnesses, depth) for player, harnesses in grown.items()]
    async with fake_engine(OMNI) as engine, servers.turnbridge(engine) as server:
        rows += [row async for row in _media(server, engine, brief)]
    rows += _pil_images()
    return [Table("paths", "CPU of one call", COLUMNS, sorted(rows, key=lambda row: row[0]))]


async def _tenfold(player, workload, field):
    return [await player.cpu_per_turn(workload.but(**{field: getattr(workload, field) * n})) for n in (1, 10)]


async def _turns(player, brief):
    name = f"{player.dialect} turn"
    await player.warm_up(brief)
    yield table_row(name, "tool result of 2,400 or 24,000 characters", *await _tenfold(player, brief, "num_chars"))
    yield table_row(name, "reply of 150 or 1,500 tokens", *await _tenfold(player, brief, "reply_tokens"))
    # Tokens come one by one, as from an engine. Without a delay, many would be read at a time.
    streaming = Player(player.server, player.engine, player.dialect, stream=True, first_step=player.next_step + 5000)
    await streaming.play(brief.but(num_turns=2, num_rollouts=1))
    costs = await _tenfold(streaming, brief.but(num_turns=1, token_delay=0.001), "reply_tokens")
    yield table_row(f"{name}, streamed", "reply of 150 or 1,500 tokens", *costs)


async def _histories(player, depth, rows):
    """Grows two rollouts, and adds a row for their last turns."""
    harnesses, costs, one = [], [], Workload(num_turns=1, num_rollouts=1)
    last = min(depth - 1, 7)
    for num_turns in (depth, depth * 10):
        harnesses += await player.play(one.but(num_turns=num_turns - last))
        costs.append(statistics.median([await player.cpu_per_turn(one, harnesses[-1:]) for _ in range(last)]))
        require("branches", len((await player.server.held(harnesses[-1].rollout)).samples), 1)
    rows.append(table_row(f"{player.dialect} turn", f"history of {depth} or {depth * 10} turns", *costs))
    return harnesses


async def _exports(player, harnesses, depth):
    server, few = player.server, max(depth // 3, 1)
    screens = [(await player.play(Workload(n, 1, modality="image")))[0] for n in (few, few * 10)]
    for name, headers in [("JSON", JSON), ("MessagePack", servers.MSGPACK)]:
        for sizes, pair in [
            (f"{depth} or {depth * 10} turns", harnesses),
            (f"{few} or {few * 10} screenshots", screens),
        ]:
            works = [lambda h=harness, headers=headers: server.export(h.rollout, "", headers) for harness in pair]
            yield table_row(f"export as {name}", sizes, *[await median_cpu(server, work) for work in works])
    works = [lambda h=harness: server.send("GET", f"/rollouts/{h.rollout.id}") for harness in harnesses]
    yield table_row(
        "read the tree", f"{depth} or {depth * 10} turns", *[await median_cpu(server, work) for work in works]
    )


async def _after_restart(player, server, harnesses, depth):
    old_url, player.server = player.server.url, server
    await player.warm_up(_BRIEF)
    for harness in harnesses:
        base_url = harness.rollout.base_url.replace(old_url, server.url)
        harness.server, harness.rollout = server, msgspec.structs.replace(harness.rollout, base_url=base_url)
    await player.engine.take_traffic()
    costs = [await player.cpu_per_turn(_BRIEF.but(num_turns=1), [harness]) for harness in harnesses]
    require("bridged turns", (await player.engine.take_traffic()).num_bridged, len(harnesses))
    return table_row(
        f"{player.dialect} turn, first after a restart", f"history of {depth} or {depth * 10} turns", *costs
    )


async def _media(server, engine, brief):
    for number, dialect in enumerate(("native", "chat"), 1):
        player = Player(server, engine, dialect, first_step=10_000 * number)
        for modality in ("image", "audio", "video"):
            workload = brief.but(modality=modality, has_tools=False, num_rollouts=min(brief.num_rollouts, 4))
            await player.play(workload.but(num_rollouts=1))
            costs = await _tenfold(player, workload, "media_bytes")
            yield table_row(f"{dialect} turn", f"{modality} of 300 kB or 3 MB", *costs)


def _pil_images():
    """The client's own CPU, as it encodes a PNG."""
    for kind in ("pages", "photos"):
        large = Image.open(io.BytesIO(inputs.PICTURES[kind](6))).convert("RGB")
        works = [lambda image=image: user(image) for image in (large.crop((0, 0, 404, 228)), large)]
        costs = [statistics.median(timeit.repeat(work, timer=time.process_time, number=1)) for work in works]
        yield table_row("client makes a message of a PIL image", f"{kind} of 404 x 228 or 1280 x 720", *costs)


async def store(num_rollouts=100_000):
    """Listing, deleting and starting with a tenth of `num_rollouts` stored, and then with all."""
    costs, stored = [], 0
    async with fake_engine(QWEN) as engine:
        with servers.data_folder() as folder:
            for count in (num_rollouts // 10, num_rollouts):
                async with servers.turnbridge_in(folder, engine) as server:
                    await _fill(server, range(stored, stored := count))
                async with servers.turnbridge_in(folder, engine) as server:
                    costs.append({name: cost async for name, cost in _store_costs(Player(server, engine), count)})
    small, large = costs
    sizes = f"{num_rollouts // 10:,} or {num_rollouts:,} rollouts"
    return [
        Table("store", "CPU of one call", COLUMNS, [table_row(name, sizes, small[name], large[name]) for name in small])
    ]


async def _fill(server, numbers):
    numbers = iter(numbers)

    async def work():
        for number in numbers:
            await server.open_one(group=f"g{number // 8}", metadata={"task": f"t{number}", "split": "train"})

    await asyncio.gather(*(work() for _ in range(16)))


async def _store_costs(player, count):
    server = player.server
    yield "start until ready", server.meter.cpu()
    yield "start until ready, by the clock", server.start_seconds
    for name, query, num_found in [
        ("list the first page", "limit=8", 8),
        ("list the newest page", "limit=8&order=newest", 8),
        ("list a group", f"group=g{count // 8 - 1}", 8),
        ("find by metadata", f"metadata.task=t{count - 1}", 1),
        ("list the finished", "finished=true", 0),
    ]:
        require(name, len((await server.call("GET", f"/rollouts?{query}"))["rollouts"]), num_found)
        yield name, await median_cpu(server, lambda query=query: server.send("GET", f"/rollouts?{query}"))
    yield "scrape the metrics", await median_cpu(server, lambda: server.send("GET", "/metrics"))
    yield "open a rollout", await median_cpu(server, server.open_one)
    doomed = await player.play(Workload(num_turns=4, num_rollouts=5, modality="image"))
    deleting = await median_cpu(server, lambda: server.send("DELETE", f"/rollouts/{doomed.pop().rollout.id}"))
    yield "delete a rollout of four screenshots", deleting
