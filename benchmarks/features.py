"""The CPU of what leaves the plain turn's path, on a small input and on one ten times as large.

Each feature is a function that sets the service up for one size. It returns the call to measure, which can be repeated.
"""

import asyncio
import copy
import functools
import itertools
import re
from collections.abc import Callable

import msgspec

from benchmarks import inputs, servers
from benchmarks.engine import fake_engine
from benchmarks.harnesses import DIALECTS
from benchmarks.paths import COLUMNS, JSON, median_cpu, table_row
from benchmarks.processes import require
from benchmarks.profiles import profiled, summarise
from benchmarks.report import Table
from benchmarks.workloads import Player, Workload
from tests.support import media
from tests.support.service import OMNI, QWEN

_REPEATS = 3
_PROFILED_CPU = 1.5  # seconds
_IDLE_SECONDS = 5.5  # vLLM closes a connection after 5
_ONE_TURN = Workload(num_turns=1, num_rollouts=1, has_tools=False)


class _Bench:
    """A service and its engine. Every text is new, so no cache has seen it."""

    def __init__(self, server, engine):
        self.server, self.engine, self._steps = server, engine, itertools.count(1000)

    def name(self):
        return str(next(self._steps))

    def text(self, num_chars=2400):
        return inputs.code(next(self._steps), num_chars)

    def question(self, *parts, num_chars=240):
        return [media.user(*parts, self.text(num_chars))]

    def screen(self):
        return self.question(inputs.media_part("image", next(self._steps), 300_000))

    async def open(self, dialect, tails=(), **options):
        harness = DIALECTS[dialect](self.server, await self.server.open_one(**options), None)
        for tail in tails:
            await harness.turn(tail)
        return harness

    async def history(self, dialect, num_turns, **options):
        return await self.open(dialect, (self.question(num_chars=2400) for _ in range(num_turns)), **options)


def _branch(harness, **fields):
    """A copy whose turns leave `harness` where it is."""
    branch = copy.copy(harness)
    branch.history, branch.options = [*harness.history], fields
    return branch


async def _top_logprobs(dialect, fields, bench, num_tokens):
    harness = await bench.open(dialect, top_logprobs=20)
    await bench.engine.configure(reply_tokens=num_tokens)
    return lambda: _branch(harness, **fields).turn(bench.question())


async def _prefill(dialect, bench, num_chars):
    harness = await bench.open(dialect)
    return lambda: _branch(harness, continue_final_message=True).turn(
        [*bench.question(), {"role": "assistant", "content": bench.text(num_chars)}]
    )


async def _continuation(bench, num_tokens):
    harness = await bench.open("native")
    await bench.engine.configure(reply_tokens=num_tokens + 150)
    harness.options = {"sampling": {"max_tokens": num_tokens}}
    await harness.turn(bench.question())
    await bench.engine.configure(reply_tokens=150)
    body = {"parent": harness.parent, "messages": [], "continue_final_message": True}
    return lambda: bench.server.send("POST", f"/rollouts/{harness.rollout.id}/turns", body)


async def _media_window(dialect, bench, num_turns):
    screens = (bench.question(media.image_part(media.noise_image(step))) for step in range(num_turns))
    harness = await bench.open(dialect, screens, media_window={"keep": 3, "max": num_turns})
    return lambda: _branch(harness).turn(bench.screen())


async def _siblings(bench, count):
    harness = await bench.history("chat", 15)
    return lambda: _branch(harness, n=count).turn(bench.question(num_chars=2400))


async def _fork(at, bench, num_turns):
    """The harness has edited the user message at this index."""
    harness = await bench.history("chat", num_turns)

    def work():
        branch = _branch(harness)
        branch.history[at] = bench.question()[0]
        return branch.turn(bench.question())

    return work


async def _tools(bench, count):
    async def work():
        tools = [copy.deepcopy(inputs.TOOLS[0]) for _ in range(count)]
        for number, tool in enumerate(tools[1:]):
            tool["function"] |= {"name": f"tool_{number}", "description": bench.text(400)}
        await _branch(await bench.open("chat"), tools=tools).turn(bench.question())

    return work


async def _omit(bench, num_chars):
    harness = await bench.history("native", 1)
    return lambda: _branch(harness, omit=["routed_experts", "tail"]).turn(bench.question(num_chars=num_chars))


async def _export(query, bench, num_turns):
    harness = await bench.open("native")
    for number in range(num_turns):
        harness.options = {"label": ("actor", "critic")[number % 2]}
        await harness.turn(bench.question(num_chars=2400))
    return lambda: bench.server.export(harness.rollout, query)


async def _bulk_export(headers, bench, count):
    group = bench.name()
    for _ in range(count):
        await bench.history("native", 1, group=group)
    url = f"/samples?group={group}"
    require("samples", len((await bench.server.call("GET", f"{url}&routed_experts=false"))["samples"]), count)
    return lambda: bench.server.send("GET", url, headers=headers)


async def _resumed(bench, num_tokens):
    harness = await bench.history("native", 15)
    await bench.engine.configure(reply_tokens=num_tokens)

    async def work():
        await bench.engine.post("/fake/faults", [{"type": "Abort", "after": num_tokens // 2}])
        await _branch(harness).turn(bench.question())

    return work


async def _after_idling(bench, num_turns):
    harness = await bench.history("native", num_turns)

    async def work():
        await asyncio.sleep(_IDLE_SECONDS)
        await _branch(harness).turn(bench.question(num_chars=2400))

    return work


async def _after_update(bench, num_screens):
    harness = await bench.open("native", (bench.screen() for _ in range(num_screens)))

    async def work():
        await bench.server.send("PUT", "/policy", {"version": bench.name()})
        await _branch(harness).turn(bench.question())

    return work


async def _speech(dialect, bench, num_frames):
    harness = await bench.open(dialect, speech={"sampling": {"min_tokens": num_frames, "max_tokens": num_frames}})
    fields = {"modalities": ["text", "audio"], "audio": {"voice": "ethan", "format": "wav"}}
    return lambda: _branch(harness, **(fields if dialect == "chat" else {})).turn(bench.question())


async def _file(make_part, bench, size):
    harness, numbers = await bench.open("native"), itertools.count(size)
    return lambda: _branch(harness).turn(bench.question(make_part(next(numbers), size)))


def _audio(format, number, seconds):
    return media.audio_part(media.audio(200 + number, seconds, format), format)


def _video(format, number, num_frames):
    return media.video_part(media.video((number * 8 % 256, 0, 0), num_frames, format=format, rate=25), format)


class Feature(msgspec.Struct, frozen=True):
    name: str
    sizes: str  # with a place for "small or large"
    small: int
    prepare: Callable
    model: str = QWEN


def _feature(name, sizes, small, prepare, *arguments, model=QWEN):
    return Feature(name, sizes, small, functools.partial(prepare, *arguments), model)


_REPLY, _HISTORY = ("reply of {} tokens", 150), ("history of {} turns", 15)
FEATURES = [
    _feature("native turn, 20 top logprobs", *_REPLY, _top_logprobs, "native", {}),
    _feature("chat turn, 20 top logprobs", *_REPLY, _top_logprobs, "chat", {"logprobs": True, "top_logprobs": 20}),
    _feature("native turn, prefilled", "prefill of {} characters", 2400, _prefill, "native"),
    _feature("chat turn, prefilled", "prefill of {} characters", 2400, _prefill, "chat"),
    _feature("native turn, continuing a cut reply", "cut after {} tokens", 150, _continuation),
    _feature("native turn, with `omit`", "message of {} characters", 2400, _omit),
    _feature("native turn that moves the media window", "history of {} turns", 10, _media_window, "native"),
    _feature("chat turn that moves the media window", "history of {} turns", 10, _media_window, "chat"),
    _feature("chat turn, with `n`", "{} choices", 8, _siblings),
    _feature("chat turn, forking at the last message", *_HISTORY, _fork, -2),
    _feature("chat turn, forking at the first message", *_HISTORY, _fork, 0),
    _feature("new rollout and chat turn, with new tools", "{} tools", 10, _tools),
    _feature("export with `label`", *_HISTORY, _export, "label=actor"),
    _feature("export with `messages`", *_HISTORY, _export, "messages=true"),
    _feature("`GET /samples` as JSON", "{} rollouts", 20, _bulk_export, JSON),
    _feature("`GET /samples` as MessagePack", "{} rollouts", 20, _bulk_export, servers.MSGPACK),
    _feature("native turn, aborted half-way and resumed", *_REPLY, _resumed),
    _feature("5.5 idle seconds, and a native turn", *_HISTORY, _after_idling),
    _feature("`PUT /policy`, and a native turn", "history of {} screenshots", 5, _after_update),
    *(_feature(f"{name} turn, spoken", "{} frames", 100, _speech, name, model=OMNI) for name in ("native", "chat")),
    *(
        _feature(f"native turn, {name} audio", "{} seconds", 6, _file, functools.partial(_audio, name), model=OMNI)
        for name in ("mp3", "flac", "ogg", "m4a")
    ),
    *(
        _feature(f"native turn, {name} video", "{} frames", 25, _file, functools.partial(_video, name), model=OMNI)
        for name in ("mp4", "webm", "avi")
    ),
]


async def features(pattern="", profile_folder=None, say=print):
    """`pattern` picks features by name. A profile is of the large input."""
    rows, profiles = [], []
    chosen = [feature for feature in FEATURES if re.search(pattern, feature.name)]
    for model, group in itertools.groupby(chosen, lambda feature: feature.model):
        async with fake_engine(model, speaks=model == OMNI) as engine, servers.turnbridge(engine) as server:
            await Player(server, engine, "chat").warm_up(_ONE_TURN)
            bench = _Bench(server, engine)
            for feature in group:
                costs = []
                for size in (feature.small, feature.small * 10):
                    await engine.configure(reply_tokens=_ONE_TURN.reply_tokens)
                    work = await feature.prepare(bench, size)
                    costs.append(await median_cpu(server, work, _REPEATS))
                sizes = feature.sizes.format(f"{feature.small:,} or {size:,}")
                rows.append(table_row(feature.name, sizes, *costs))
                say(" | ".join(rows[-1]))
                if profile_folder:
                    path = profile_folder / f"{'-'.join(re.findall(r'[a-zA-Z0-9]+', feature.name))}.folded"
                    await _profile(server, work, path)
                    profiles += summarise(path)
    return [Table("features", "CPU of one call", COLUMNS, rows), *profiles]


async def _profile(server, work, path):
    end = server.meter.own_cpu() + _PROFILED_CPU
    with profiled(server.meter.pid, path):
        while server.meter.own_cpu() < end:
            await work()
