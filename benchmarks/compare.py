"""turnbridge against a peer: the same rollouts on the same fake engine, each side in a fresh process."""

import collections
import itertools
import math
import statistics
import time
from contextlib import nullcontext

import msgspec
import numpy as np

from benchmarks import inputs, servers
from benchmarks.engine import fake_engine
from benchmarks.processes import Invalid, require
from benchmarks.profiles import profiled
from benchmarks.report import Table, ms, size, verdict
from benchmarks.workloads import WORKLOADS, Player
from tests.support.service import QWEN

SIDES = ("peer", "native", "chat", "messages", "responses")
MEMORY_TARGET = 5
ENGINE_BYTES_TARGETS = {"screens": 10}
_LATENCY_TURNS = 96
_STREAMED_LATENCY_TURNS = 1  # each takes seconds


class Peer(msgspec.Struct, frozen=True):
    name: str
    engine_options: dict
    # How many times less CPU turnbridge must use, and the goal beyond that: by workload, or by workload and side.
    targets: dict
    workloads: tuple[str, ...]


VERIFIERS = Peer(
    "verifiers",
    {"shape": "prime-rl"},
    {
        "tools": (7, 10),
        "long": (10, 15),
        "screens": (13, 20),
        ("screens", "chat"): (9, 20),
        "single": (3, 4),
        "last-three": (5, 10),
        "streamed": (2, 4),
    },
    tuple(WORKLOADS),
)
# It takes only text, and keeps no routing.
AGENTCORE = Peer("agentcore", {"routing": None}, {"tools": (5, None)}, ("tools", "long", "single"))


class Load(msgspec.Struct, frozen=True):
    """A side's costs under the whole workload. CPU and engine bytes are per turn."""

    cpu: float
    turns_per_second: float
    engine_bytes: float
    memory_gain: int
    resident: int


class Run(msgspec.Struct, frozen=True):
    load: Load
    samples: list[list[servers.Digest]]  # by rollout
    added: list[float] = []  # for each turn played alone, the seconds beyond the engine's
    cpu_by_turn: list[float] = []
    # turnbridge only, in bytes per rollout.
    stored: float | None = None
    exported: dict[str, int] = {}


async def measure(engine, workload, side, *, peer=VERIFIERS, latency_turns=_LATENCY_TURNS, profile=None):
    """With no `latency_turns`, only the load is played."""
    async with servers.peer(peer.name, engine) if side == "peer" else servers.turnbridge(engine) as server:
        await engine.post("/reset_mm_cache")
        player = Player(server, engine, "chat" if side == "peer" else side, stream=bool(workload.token_delay))
        await player.warm_up(workload)
        with profiled(server.meter.pid, profile) if profile else nullcontext():
            rollouts, load = await _under_load(player, workload, has_routing=peer is not AGENTCORE)
        samples = [await _checked_samples(server, rollout, workload) for rollout in rollouts]
        if not latency_turns:
            return Run(load, samples)
        exported = await _export_sizes(server, rollouts[0]) if workload.keep_images and side != "peer" else {}
        stored = server.stored_bytes() if exported else None
        alone = workload.but(num_rollouts=math.ceil(latency_turns / workload.num_turns))
        if exported:
            alone = alone.but(num_rollouts=1)
        added, cpu_by_turn = await _one_at_a_time(player, alone)
        if exported:
            stored = server.stored_bytes() - stored
        return Run(load, samples, added, cpu_by_turn, stored, exported)


async def _under_load(player, workload, has_routing):
    server, num_turns = player.server, workload.num_rollouts * workload.num_turns
    await player.engine.take_traffic()
    resident = server.meter.resident()
    cpu, started = server.meter.cpu(), time.perf_counter()
    harnesses = await player.play(workload)
    seconds, cpu = time.perf_counter() - started, server.meter.cpu() - cpu
    await server.settle()
    traffic, after = await player.engine.take_traffic(), server.meter.resident()
    require("engine requests", traffic.num_requests, num_turns)
    if has_routing and not workload.keep_images:  # the engine can tell only by the routing that is asked for
        require("bridged turns", traffic.num_bridged, num_turns - workload.num_rollouts)
    load = Load(cpu / num_turns, num_turns / seconds, traffic.num_bytes / num_turns, after - resident, after)
    return [harness.rollout for harness in harnesses], load


async def _checked_samples(server, rollout, workload):
    held = await server.held(rollout)
    require("stored turns", held.num_turns, workload.num_turns)
    require("samples in a rollout", len(held.samples), workload.num_samples)
    return held.samples


async def _export_sizes(server, rollout):
    return {query: len(await server.export(rollout, query)) for query in ("", "media=table")}


async def _one_at_a_time(player, workload):
    """With nothing else in flight, a turn's time less the engine's is what the bridge added, with no queueing."""
    harnesses, meter = await player.open(workload), player.server.meter
    await player.engine.take_traffic()
    marks = [(0, meter.own_cpu())]
    await player.play(workload, harnesses, concurrency=1, on_turn=lambda took: marks.append((took, meter.own_cpu())))
    seconds, cpu = np.array(marks).T
    added = seconds[1:] - (await player.engine.take_traffic()).seconds
    return added.tolist(), np.median(np.diff(cpu).reshape(-1, workload.num_turns), axis=0).tolist()


def _sides_of(workload):
    if workload.token_delay:
        return "peer", "chat", "messages", "responses"
    # Only a whole-history dialect can edit the history.
    return ("peer", "chat") if workload.keep_images else ("peer", "native", "chat")


async def compare(workloads, sides, *, peer=VERIFIERS, num_runs=1, profile_folder=None, say=print):
    """A list of runs for each workload and side. The order of the sides is reversed in every other run.

    Only the first run has latencies and export sizes.
    """
    runs = {name: collections.defaultdict(list) for name in workloads}
    inputs.corpus()  # a bad one is reported here, and not by the engine's process
    async with fake_engine(QWEN, **peer.engine_options) as engine:
        for number, (name, workload) in itertools.product(range(num_runs), workloads.items()):
            latency_turns = 0 if number else _STREAMED_LATENCY_TURNS if workload.token_delay else _LATENCY_TURNS
            for side in [side for side in _sides_of(workload) if side in sides][:: -1 if number % 2 else 1]:
                profile = profile_folder and profile_folder / f"{name}-{side}.folded"
                run = await measure(engine, workload, side, peer=peer, latency_turns=latency_turns, profile=profile)
                runs[name][side].append(run)
                say(f"run {number + 1}, {name}, {side}: {ms(run.load.cpu)} of CPU a turn")
            if runs[name] and not workload.keep_images:
                require_same_samples({side: each[-1] for side, each in runs[name].items()})
    return {name: dict(by_side) for name, by_side in runs.items() if by_side}


def medians(runs):
    """Each side's first run, with the median of all its runs' loads."""

    def median(each):
        loads = (msgspec.structs.astuple(run.load) for run in each)
        return msgspec.structs.replace(each[0], load=Load(*map(statistics.median, zip(*loads, strict=True))))

    return {name: {side: median(each) for side, each in by_side.items()} for name, by_side in runs.items()}


def require_same_samples(by_side):
    (first, expected), *others = by_side.items()
    for side, run in others:
        if run.samples != expected.samples:
            raise Invalid(f"the samples of {side} differ from those of {first}")


def tables(runs, peer=VERIFIERS):
    flat = [(name, side, run) for name, by_side in medians(runs).items() for side, run in by_side.items()]
    columns = ["workload", "server", "CPU a turn", "turns a second", "added p50", "added p99"]
    columns += ["memory gained", "resident", "to the engine, a turn"]
    yield Table(f"{peer.name}-costs", "Costs", columns, [_costs(*entry) for entry in flat])
    ours = [(name, side) for name, side, _ in flat if side != "peer" and "peer" in runs[name]]
    if rows := [_ratios(peer, name, side, runs[name]) for name, side in ours]:
        columns = ["workload", "route", "CPU", "runs", "must", "goal", "memory gained", "must", "engine bytes", "must"]
        yield Table(f"{peer.name}-ratios", f"How many times less than {peer.name}", columns, rows)
    if rows := [[name, size(run.stored), *map(size, run.exported.values())] for name, _, run in flat if run.exported]:
        columns = ["workload", "stored", "export", "export with `media=table`"]
        yield Table("forks", "Bytes for one rollout that forks at every step", columns, rows)


def _costs(name, side, run):
    load, latencies = run.load, map(ms, np.percentile(run.added, [50, 99]))
    sizes = map(size, (load.memory_gain, load.resident, load.engine_bytes))
    return [name, side, ms(load.cpu), f"{load.turns_per_second:.0f}", *latencies, *sizes]


def _ratios(peer, name, side, by_side):
    """Each is the median of the runs' own ratios."""

    def ratios(field, least=0):
        pairs = zip(by_side["peer"], by_side[side], strict=True)
        return [getattr(theirs.load, field) / max(getattr(ours.load, field), least) for theirs, ours in pairs]

    def against(each, *targets):
        ratio = statistics.median(each)
        return [f"{ratio:.1f}x", *(f"{target}x {verdict(ratio >= target)}" if target else "" for target in targets)]

    cpu, *verdicts = against(ratios("cpu"), *peer.targets.get((name, side), peer.targets.get(name, (None, None))))
    # Under a megabyte, a gain is the allocator's noise.
    memory = against(ratios("memory_gain", 1e6), MEMORY_TARGET if peer is VERIFIERS else None)
    return [
        *(name, side, cpu, ", ".join(f"{ratio:.1f}" for ratio in ratios("cpu")), *verdicts),
        *(("", "") if WORKLOADS[name].token_delay else memory),  # so few rollouts gain too little to compare
        *against(ratios("engine_bytes"), ENGINE_BYTES_TARGETS.get(name)),
    ]
