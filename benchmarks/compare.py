"""turnbridge against the peer: the same rollouts on the same fake engine, each side in a fresh process."""

import math
import time
from contextlib import nullcontext

import msgspec
import numpy as np

from benchmarks import servers
from benchmarks.engine import fake_engine
from benchmarks.processes import Invalid, require
from benchmarks.profiles import profiled
from benchmarks.report import Table, ms, size, verdict
from benchmarks.workloads import Player
from tests.support.service import QWEN

SIDES = ("peer", "native", "chat")
# How many times less CPU than the peer: the target, and the goal beyond it.
CPU_TARGETS = {"tools": (6, 10), "long": (8, 15), "screens": (12, 20), "single": (2, 4)}
CPU_EXCEPTIONS = {("screens", "chat"): 7}
MEMORY_TARGET = 5
ENGINE_BYTES_TARGETS = {"screens": 10}
_LATENCY_TURNS = 96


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
    added: list[float]  # for each turn played alone, the seconds beyond the engine's
    cpu_by_turn: list[float]
    # turnbridge only, in bytes per rollout.
    stored: float | None = None
    exported: dict[str, int] = {}


async def measure(engine, workload, side, *, latency_turns=_LATENCY_TURNS, profile=None):
    async with (servers.peer if side == "peer" else servers.turnbridge)(engine) as server:
        await engine.post("/reset_mm_cache")
        player = Player(server, engine, "chat" if side == "peer" else side)
        await player.warm_up(workload)
        with profiled(server.meter.pid, profile) if profile else nullcontext():
            rollouts, load = await _under_load(player, workload)
        samples = [await _checked_samples(server, rollout, workload) for rollout in rollouts]
        exported = await _export_sizes(server, rollouts[0]) if workload.keep_images and side != "peer" else {}
        stored = server.stored_bytes() if exported else None
        alone = workload.but(num_rollouts=math.ceil(latency_turns / workload.num_turns))
        if exported:
            alone = alone.but(num_rollouts=1)
        added, cpu_by_turn = await _one_at_a_time(player, alone)
        if exported:
            stored = server.stored_bytes() - stored
        return Run(load, samples, added, cpu_by_turn, stored, exported)


async def _under_load(player, workload):
    server, num_turns = player.server, workload.num_rollouts * workload.num_turns
    await player.engine.take_traffic()
    resident = server.meter.resident()
    cpu, started = server.meter.cpu(), time.perf_counter()
    harnesses = await player.play(workload)
    seconds, cpu = time.perf_counter() - started, server.meter.cpu() - cpu
    await server.settle()
    traffic, after = await player.engine.take_traffic(), server.meter.resident()
    require("engine requests", traffic.num_requests, num_turns)
    if not workload.keep_images:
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


async def compare(workloads, sides, *, profile_folder=None, say=print):
    """The runs by workload and side."""
    runs = {}
    async with fake_engine(QWEN, shape="prime-rl") as engine:
        for name, workload in workloads.items():
            runs[name] = {}
            for side in sides:
                if side == "native" and workload.keep_images:
                    continue  # only a whole-history dialect can edit the history
                profile = profile_folder and profile_folder / f"{name}-{side}.folded"
                runs[name][side] = run = await measure(engine, workload, side, profile=profile)
                say(f"{name}, {side}: {ms(run.load.cpu)} of CPU a turn")
            if not workload.keep_images:
                require_same_samples(runs[name])
    return runs


def require_same_samples(by_side):
    (first, expected), *others = by_side.items()
    for side, run in others:
        if run.samples != expected.samples:
            raise Invalid(f"the samples of {side} differ from those of {first}")


def tables(runs):
    flat = [(name, side, run) for name, by_side in runs.items() for side, run in by_side.items()]
    columns = ["workload", "server", "CPU a turn", "turns a second", "added p50", "added p99"]
    columns += ["memory gained", "resident", "to the engine, a turn"]
    yield Table("costs", "Costs", columns, [_costs(*entry) for entry in flat])
    pairs = [(name, side, run.load, runs[name]["peer"].load) for name, side, run in flat if "peer" in runs[name]]
    if rows := [_ratios(*pair) for pair in pairs if pair[0] in CPU_TARGETS and pair[1] != "peer"]:
        columns = ["workload", "route", "CPU", "target", "goal", "memory gained", "target", "engine bytes", "target"]
        yield Table("ratios", "How many times less than the peer", columns, rows)
    if rows := [[name, size(run.stored), *map(size, run.exported.values())] for name, _, run in flat if run.exported]:
        columns = ["workload", "stored", "export", "export with `media=table`"]
        yield Table("forks", "Bytes for one rollout that forks at every step", columns, rows)


def _costs(name, side, run):
    load, latencies = run.load, map(ms, np.percentile(run.added, [50, 99]))
    sizes = map(size, (load.memory_gain, load.resident, load.engine_bytes))
    return [name, side, ms(load.cpu), f"{load.turns_per_second:.0f}", *latencies, *sizes]


def _ratios(name, side, ours, theirs):
    def against(ratio, *targets):
        return [f"{ratio:.1f}x", *(f"{target}x {verdict(ratio >= target)}" if target else "" for target in targets)]

    target, goal = CPU_TARGETS[name]
    return [
        name,
        side,
        *against(theirs.cpu / ours.cpu, CPU_EXCEPTIONS.get((name, side), target), goal),
        # Under a megabyte, a gain is the allocator's noise.
        *against(theirs.memory_gain / max(ours.memory_gain, 1e6), MEMORY_TARGET),
        *against(theirs.engine_bytes / ours.engine_bytes, ENGINE_BYTES_TARGETS.get(name)),
    ]
