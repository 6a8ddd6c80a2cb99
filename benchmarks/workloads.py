"""The shapes of rollout, and playing them against a server."""

import asyncio

import msgspec

from benchmarks import inputs
from benchmarks.harnesses import DIALECTS
from benchmarks.processes import require

CONCURRENCY = 8


class Workload(msgspec.Struct, frozen=True):
    num_turns: int
    num_rollouts: int
    num_chars: int = 2400
    reply_tokens: int = 150
    modality: str | None = None  # with one, a turn brings a file in place of the text
    media_bytes: int = 300_000
    keep_images: int | None = None
    has_tools: bool = True
    token_delay: float = 0  # the seconds that the engine takes over each token

    def but(self, **changes):
        return msgspec.structs.replace(self, **changes)

    def tail(self, step, harness):
        content, call_id = self._content(step), harness.call_id
        if not harness.num_sampled:
            return [{"role": "system", "content": inputs.SYSTEM}, {"role": "user", "content": content}]
        if not self.has_tools:
            return [{"role": "user", "content": content}]
        if self.modality is None:
            return [{"role": "tool", "tool_call_id": call_id, "content": content}]
        return [{"role": "tool", "tool_call_id": call_id, "content": "Done."}, {"role": "user", "content": content}]

    def _content(self, step):
        if self.modality is None:
            return inputs.code(step, self.num_chars)
        return [inputs.media_part(self.modality, step, self.media_bytes), {"type": "text", "text": inputs.label(step)}]

    @property
    def num_samples(self):
        """Of one rollout. Dropping an image changes the history, which starts a new branch."""
        return max(self.num_turns - self.keep_images + 1, 1) if self.keep_images else 1


WORKLOADS = {
    "tools": Workload(num_turns=32, num_rollouts=16),
    "long": Workload(num_turns=150, num_rollouts=4),
    "screens": Workload(num_turns=24, num_rollouts=8, modality="image"),
    "single": Workload(num_turns=1, num_rollouts=256, reply_tokens=1500, has_tools=False),
    "last-three": Workload(num_turns=50, num_rollouts=2, modality="image", keep_images=3),
    "streamed": Workload(num_turns=1, num_rollouts=16, reply_tokens=1500, has_tools=False, token_delay=0.002),
}


class Player:
    """Plays rollouts, numbering the steps so that no two get the same input however the rollouts interleave."""

    def __init__(self, server, engine, dialect="native", *, stream=False, first_step=10_000):
        self.server, self.engine, self.dialect, self.stream = server, engine, dialect, stream
        self.next_step = first_step

    async def open(self, workload):
        tools = inputs.TOOLS if workload.has_tools else None
        rollouts = await self.server.open(workload.num_rollouts, tools if self.dialect == "native" else None)
        return [DIALECTS[self.dialect](self.server, rollout, tools, self.stream) for rollout in rollouts]

    async def play(self, workload, harnesses=None, *, concurrency=CONCURRENCY, on_turn=None):
        """Gives `num_turns` turns to each of `harnesses`, or of new rollouts, and returns them.

        `on_turn` is called with each turn's seconds.
        """
        await self.engine.configure(reply_tokens=workload.reply_tokens, token_delay=workload.token_delay)
        harnesses = harnesses or await self.open(workload)
        first, self.next_step = self.next_step, self.next_step + len(harnesses) * workload.num_turns
        waiting = zip(harnesses, range(first, self.next_step, workload.num_turns), strict=True)

        async def work():
            for harness, start in waiting:
                num_sampled = harness.num_sampled + workload.num_turns * workload.reply_tokens
                for step in range(start, start + workload.num_turns):
                    if workload.keep_images:
                        harness.drop_images(workload.keep_images - 1)
                    seconds = await harness.turn(workload.tail(step, harness))
                    if on_turn:
                        on_turn(seconds)
                require("sampled tokens", harness.num_sampled, num_sampled)

        await asyncio.gather(*(work() for _ in range(concurrency)))
        return harnesses

    async def cpu_per_turn(self, workload, harnesses=None):
        harnesses = harnesses or await self.open(workload)
        return await self.server.meter.cpu_of(self.play(workload, harnesses)) / len(harnesses) / workload.num_turns

    async def warm_up(self, workload):
        num_turns = min(workload.num_turns, 4)
        await self.play(workload.but(num_turns=num_turns, num_rollouts=32 // num_turns, token_delay=0))
