"""Whether a turn's CPU grows with the history before it."""

import numpy as np

from benchmarks import servers
from benchmarks.engine import fake_engine
from benchmarks.report import Table, ms, verdict
from benchmarks.workloads import Player, Workload
from tests.support.service import QWEN

TARGET = 2
_TURN = Workload(num_turns=1, num_rollouts=1)
_TURN_TOKENS = 750  # about what a turn adds


async def flat(shallow=2_000, deep=128_000, num_deep=3, turns_each=12):
    async with fake_engine(QWEN) as engine, servers.turnbridge(engine) as server:
        player = Player(server, engine)
        await player.warm_up(_TURN.but(num_turns=4))
        short = [await _grown(player, shallow - _TURN_TOKENS) for _ in range(num_deep * turns_each)]
        long = [await _grown(player, deep - _TURN_TOKENS * turns_each // 2) for _ in range(num_deep)]
        # In alternation, so that a change in the machine's speed falls on both.
        pairs = [[await _turn(player, one) for one in pair] for pair in zip(short, long * turns_each, strict=True)]
    medians = np.median(pairs, axis=0)
    growth = medians[1, 1] / medians[0, 1]
    cells = [f"{ms(cpu)} at {num_tokens:,.0f} tokens" for num_tokens, cpu in medians]
    row = [*cells, f"{growth:.2f}x", f"{TARGET}x {verdict(growth <= TARGET)}"]
    return [Table("flat", "CPU of a native turn", ["short history", "long history", "growth", "target"], [row])]


async def _grown(player, num_tokens):
    (harness,) = await player.play(_TURN)
    while harness.num_prompt_tokens < num_tokens - _TURN_TOKENS // 2:
        await player.play(_TURN, [harness])
    return harness


async def _turn(player, harness):
    cpu = await player.cpu_per_turn(_TURN, [harness])
    return harness.num_prompt_tokens, cpu
