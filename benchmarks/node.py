"""The CPU that a screenshot turn costs a node outside the model: turnbridge and vLLM's API process together."""

import itertools
from contextlib import nullcontext

import numpy as np

from benchmarks import inputs, servers
from benchmarks.processes import require
from benchmarks.profiles import profiled
from benchmarks.real_vllm import Vllm, api_process
from benchmarks.report import Table, ms, verdict
from tests.support import media
from tests.support.service import QWEN

TARGET = 3
NUM_SCREENSHOTS = 26
_SHOWN = (1, 2, 5, 10, 15, 20, NUM_SCREENSHOTS)
_COLUMNS = ["screenshot", "vLLM's chat route", "API process", "turnbridge", "both", "times less", "target"]


async def _rollout(server, engine, is_bridged, steps):
    """`[screenshot, (API process, turnbridge)]` seconds of CPU, and the tokens of the first prompt."""
    meters, costs, prompts = (api_process(server), server.meter), [], []
    harness = await engine.chat(server, is_bridged)
    for step in steps:
        tail = [media.user(media.image_part(inputs.picture(step)), "What next?")]
        before = np.array([meter.own_cpu() for meter in meters])
        await harness.turn(tail)
        costs.append([meter.own_cpu() for meter in meters] - before)
        prompts.append(harness.num_prompt_tokens)
        if not is_bridged:  # as turnbridge does, ask only for the routing that is new
            harness.options["routed_experts_prompt_start"] = harness.num_prompt_tokens
    require("sampled tokens", harness.num_sampled, len(steps) * engine.reply_tokens)
    require("screenshots in the last prompt", prompts[-1] >= len(steps) * inputs.SCREEN_TOKENS, True)
    if is_bridged:
        require("samples in a rollout", len((await server.held(harness.rollout)).samples), 1)
    return np.array(costs), prompts[0]


async def node(num_runs, profile_folder=None):
    """Every screenshot is new, so that neither side is served from what the other left in vLLM's caches."""
    limit = f'--limit-mm-per-prompt={{"image":{NUM_SCREENSHOTS},"video":0}}'
    engine = Vllm(QWEN, 16, "--dtype=float32", "--max-model-len=32768", limit)
    steps, costs = itertools.count(), {False: [], True: []}
    async with servers.turnbridge(engine) as server:

        def play(is_bridged, count):
            return _rollout(server, engine, is_bridged, [*itertools.islice(steps, count)])

        (_, theirs), (_, ours) = await play(False, 2), await play(True, 2)  # the warm-up
        require("prompt tokens", ours, theirs)
        for number in range(num_runs):
            for is_bridged in (True, False) if number % 2 else (False, True):
                path = profile_folder and profile_folder / f"node-{'tokens' if is_bridged else 'chat'}.folded"
                with profiled(api_process(server).pid, path) if path else nullcontext():
                    costs[is_bridged].append((await play(is_bridged, NUM_SCREENSHOTS))[0])
    return [table(np.array(costs[False])[..., 0], np.array(costs[True]))]


def table(theirs, ours):
    """From `[run, screenshot]` and `[run, screenshot, (API process, turnbridge)]` seconds."""
    rows, both = [], ours.sum(axis=2)
    for number in _SHOWN:
        at = np.s_[:, number - 1]
        ratio = np.median(theirs[at] / both[at])
        costs = np.median(theirs[at]), *np.median(ours[at], axis=0), np.median(both[at])
        target = f"{TARGET}x {verdict(ratio >= TARGET)}" if number == NUM_SCREENSHOTS else ""
        rows.append([str(number), *map(ms, costs), f"{ratio:.1f}x", target])
    return Table("node", "CPU of a screenshot turn, outside the model", _COLUMNS, rows)
