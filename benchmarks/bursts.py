"""Scenarios for `bounds`: what a rollout can store, siblings, forks, and engine traffic that comes all at once."""

import asyncio
import gzip
from functools import partial

from benchmarks import inputs
from benchmarks.arena import Scenario
from benchmarks.bounds import chat, flood
from benchmarks.engine import ROUTING
from benchmarks.processes import require
from benchmarks.report import size
from benchmarks.workloads import WORKLOADS, Player

_GZIP = {"Content-Encoding": "gzip"}
_MB = 10**6


def _words(num_tokens):
    return "the " * num_tokens


def _long_name(number=0):
    return gzip.compress(chat("Hi", n=128).replace(b'"role"', b'"name":"%d%s","role"' % (number, b"x" * 12 * _MB)))


async def long_names(arena):
    """Each is new to the rollout, so nothing but its budget stops them."""
    rollout, bodies = await arena.server.open_one(), [*map(_long_name, range(30))]
    async with arena.measuring():
        for body in bodies:
            await arena.sandboxed(rollout, body, headers=_GZIP)


async def siblings(make_content, arena, **fields):
    rollout, body = await arena.server.open_one(), chat(make_content(), n=128, **fields)
    async with arena.measuring():
        await arena.sandboxed(rollout, body)
    arena.remark = f"{size((await arena.engine.take_traffic()).num_bytes)} to the engine"


async def last_three(num_steps, arena):
    workload = WORKLOADS["last-three"].but(num_turns=num_steps, num_rollouts=1)
    async with arena.measuring(with_neighbour=False):
        await Player(arena.server, arena.engine, "chat").play(workload)
        arena.answers[200] = num_steps


async def huge_routing(arena, *, stream):
    """As many rows as a context of 262,144 tokens has, of a model with more than 256 experts."""
    await arena.engine.configure(routing={"layers": ROUTING.layers, "top_k": ROUTING.top_k, "experts": 512})
    await landing_together(1, 8, arena, stream=stream, prompt=_words(262_000))


async def _all_held(arena, turns, count):
    while await arena.engine.num_held() < count and not turns.done():
        await asyncio.sleep(0.1)


async def landing_together(count, num_tokens, arena, *, stream=False, prompt="Hi"):
    """Native turns, whose replies carry the routing too."""
    await arena.engine.configure(reply_tokens=num_tokens)
    first, *rollouts = [await arena.server.open_one(sampling={"max_tokens": num_tokens}) for _ in range(count + 1)]
    body = {"parent": None, "messages": [{"role": "user", "content": prompt}], "stream": stream}
    await arena.send("POST", f"/rollouts/{first.id}/turns", body)
    await arena.engine.post("/burst/hold")
    async with arena.measuring():
        turns = (arena.send("POST", f"/rollouts/{each.id}/turns", body) for each in rollouts)
        await asyncio.gather(*turns, arena.engine.post("/burst/release", {"count": count}))
    for rollout in rollouts:
        require("stored turns", (await arena.server.call("GET", f"/rollouts/{rollout.id}"))["num_turns"], 1)


async def resending(count, arena):
    """A pause cuts every reply and empties the engine's media cache, so each rollout sends its five pictures again."""

    async def first_turn(number):
        rollout = await arena.server.open_one()
        pictures = [inputs.media_part("image", 5 * number + step, 2 * _MB) for step in range(5)]
        path, body = (
            f"/rollouts/{rollout.id}/turns",
            {"parent": None, "messages": [{"role": "user", "content": pictures}]},
        )
        return path, (await arena.server.call("POST", path, body))["id"]

    begun, more = [await first_turn(number) for number in range(count)], [{"role": "user", "content": "Go on."}]
    await arena.engine.post("/fake/hold")
    turns = asyncio.gather(*(arena.send("POST", path, {"parent": parent, "messages": more}) for path, parent in begun))
    await _all_held(arena, turns, count)
    async with arena.measuring(with_neighbour=False):
        for path in ("/pause", "/fake/release", "/resume"):
            await arena.engine.post(path)
        await turns


def _burst(title, *args, **options):
    return Scenario(title, partial(landing_together, *args, **options), wait=None, health=None, answers=(200,))


_OK = (200,)
SCENARIOS = {
    "names": Scenario(
        "30 times 12 kB of gzip: `n=128` and a 12 MB `name`, under a rollout budget of 256 MiB",
        long_names,
        disk=2**28,
        answers=(200, 409),
        flags=("--max-rollout-bytes", "256MiB"),
    ),
    "siblings": Scenario(
        "`n=128` on 30,000 tokens", partial(siblings, partial(_words, 30_000)), disk=50 * _MB, answers=_OK
    ),
    "siblings-picture": Scenario(
        "`n=128` on a picture of 8 MB",
        partial(siblings, lambda: [inputs.media_part("image", 0, 8 * _MB)]),
        disk=50 * _MB,
        answers=_OK,
    ),
    "siblings-turns": Scenario(
        "`n=128` on 30,000 tokens, with `include_turn`",
        partial(siblings, partial(_words, 30_000), include_turn=True),
        disk=50 * _MB,
        answers=_OK,
    ),
    "tiny-siblings": Scenario(
        "64 callers: a small turn with `n=128`",
        partial(flood, lambda: chat("Hi", n=128), callers=64),
        answers=(200, 429),
    ),
    "spaces": Scenario("1 MB of spaces with `n=24`", partial(flood, lambda: chat(" " * _MB, n=24)), answers=(200, 400)),
    **{
        f"last-three-{steps}": Scenario(
            f"the last three screenshots, {steps} steps", partial(last_three, steps), disk=1e9, answers=_OK
        )
        for steps in (100, 200, 500)
    },
    "huge-routing": Scenario("one reply with 201 MB of routing", partial(huge_routing, stream=False), answers=_OK),
    "huge-routing-streamed": Scenario("the same, streamed", partial(huge_routing, stream=True), answers=_OK),
    "replies": _burst("1,000 replies of 8,000 tokens land together", 1000, 8000),
    "replies-streamed": _burst("the same, streamed", 1000, 8000, stream=True),
    "short-replies": _burst("4,096 replies of 1,000 tokens land together", 4096, 1000),
    "replies-4096": _burst("4,096 replies of 8,000 tokens land together", 4096, 8000),
    "replies-4096-streamed": _burst("the same, streamed", 4096, 8000, stream=True),
    "resend": Scenario("after a pause, 120 rollouts resend 10 MB each", partial(resending, 120), answers=_OK),
}
