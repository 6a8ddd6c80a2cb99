"""Loads that press on the service's bounds at its HTTP edge: bodies, connections and exports."""

import asyncio
import gzip
import time
from contextlib import ExitStack, closing
from functools import partial

import msgspec
from yarl import URL

from benchmarks import arena as arenas
from benchmarks import inputs
from benchmarks.arena import Scenario
from benchmarks.report import Table

SECONDS = 5
LARGEST = 262_000_000
COUNT = "/v1/messages/count_tokens"


def chat(content, **fields):
    body = {"model": "any", "max_tokens": 8, "messages": [{"role": "user", "content": content}]}
    return msgspec.json.encode(body | fields)


def text(size):
    """One emoji makes Python keep four bytes for every character."""
    return chat("WORDS🙂").replace(b"WORDS", b"some words " * (size // 11))


def with_tool(schema):
    return chat("Hi", tools=[{"type": "function", "function": {"name": "f", "parameters": {"default": schema}}}])


def nested(depth):
    return [nested(depth - 1)] if depth else []


def large_files():
    """Three near the largest size, and then a part that is refused, so that all is read and no engine is needed."""
    return chat([*(inputs.media_part("video", step, 64_000_000) for step in range(3)), {"type": "file"}])


async def flood(make_body, arena, callers=1, **options):
    """One rollout's key sends the body again and again, from each of `callers`."""
    rollout, body = await arena.server.open_one(), make_body()

    async def keep_sending(until):
        while time.monotonic() < until:
            await arena.sandboxed(rollout, body, **options)

    async with arena.measuring():
        await asyncio.gather(
            asyncio.sleep(SECONDS), *(keep_sending(time.monotonic() + SECONDS) for _ in range(callers))
        )


async def stalled_uploads(arena):
    """Eight rollouts each declare the largest body, send its first byte, and fall silent."""
    url = URL(arena.url)
    with ExitStack() as stack:
        for rollout in await arena.server.open(8, None):
            _, writer = await asyncio.open_connection(url.host, url.port)
            stack.enter_context(closing(writer))
            head = f"POST /v1/messages HTTP/1.1\r\nHost: {url.host}\r\nx-api-key: {rollout.api_key}\r\n"
            writer.write(f"{head}Content-Length: {2**28}\r\n\r\n{{".encode())
            await writer.drain()
        async with arena.measuring():
            await asyncio.sleep(SECONDS)


async def exports(path, arena):
    rollout, parent = await arena.server.open_one(), None
    for step in range(20):
        message = {"role": "user", "content": [inputs.media_part("image", step, 2_150_000)]}
        turn = await arena.server.call(
            "POST", f"/rollouts/{rollout.id}/turns", {"parent": parent, "messages": [message]}
        )
        parent = turn["id"]
    async with arena.measuring():
        await asyncio.gather(*(arena.send("GET", path.format(rollout.id)) for _ in range(20)))


async def crowd(arena):
    rollouts = await arena.server.open(2000, None)
    await arena.engine.configure(request_delay=3)
    async with arena.measuring(with_neighbour=False):
        await asyncio.gather(*(arena.sandboxed(rollout, chat("Hi")) for rollout in rollouts))


def _flood(title, make_body, answers, context=2**17, **options):
    return Scenario(title, partial(flood, make_body, **options), answers=answers, context=context)


_GZIP = {"Content-Encoding": "gzip"}
_INLINE = "samples?media=inline&messages=true"
SCENARIOS = {
    "quiet": Scenario("none", lambda arena: flood(bytes, arena, callers=0)),
    "emoji": _flood("2 callers: 262 MB of text with one emoji", partial(text, LARGEST), (400,), callers=2),
    "text": _flood("16 callers: 16 MB of text with one emoji", partial(text, 16_000_000), (400, 429), callers=16),
    "count": _flood(
        "32 callers: count the tokens of 1 MB",
        lambda: chat(inputs.code(0, 10**6)),
        (200,),
        callers=32,
        context=2**20,
        path=COUNT,
    ),
    "small-counts": _flood(
        "512 callers: count the tokens of 30 kB", lambda: chat(inputs.code(0, 30_000)), (200,), callers=512, path=COUNT
    ),
    "files": _flood("2 callers: three files of 64 MB", large_files, (400, 429), callers=2),
    "values": _flood(
        "8 callers: a tool with 190,000 keys",
        lambda: with_tool(dict.fromkeys(map(str, range(190_000)), 1)),
        (400, 429),
        callers=8,
    ),
    "deep": _flood(
        "8 callers: a tool with 1,500 lists, each 120 deep",
        lambda: with_tool([nested(120)] * 1500),
        (400, 429),
        callers=8,
    ),
    "gzip": _flood(
        "64 callers: gzip that grows to 262 MB",
        lambda: gzip.compress(text(LARGEST)),
        (400, 429),
        callers=64,
        headers=_GZIP,
    ),
    "parallel": _flood("2,000 callers: a small turn", lambda: chat("Hi"), (200,), callers=2000),
    "declared": Scenario("8 uploads declare 256 MiB and stall", stalled_uploads),
    "exports": Scenario(
        "20 inline exports of a 50 MB rollout", partial(exports, f"/rollouts/{{}}/{_INLINE}"), answers=(200,)
    ),
    "bulk-exports": Scenario("the same by `GET /samples`", partial(exports, f"/{_INLINE}&id={{}}"), answers=(200,)),
    "descriptors": Scenario(
        "2,000 rollouts at once, with 1,024 descriptors", crowd, health=None, answers=(200, 429), descriptors=1024
    ),
}


async def bounds(scenarios, memory_cap, say):
    rows = []
    for scenario in scenarios:
        rows.append(await arenas.run(scenario, memory_cap))
        say(" | ".join(rows[-1]))
    return [Table("bounds", f"under a cap of {memory_cap / 2**30:g} GiB", arenas.COLUMNS, rows)]
