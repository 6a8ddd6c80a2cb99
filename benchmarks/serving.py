"""turnbridge against vLLM's own chat route, in alternating pairs on one real engine."""

import asyncio
import itertools
import time

import numpy as np

from benchmarks import inputs, servers
from benchmarks.harnesses import Chat
from benchmarks.processes import require
from benchmarks.report import Table, ms, verdict
from tests.support import media
from tests.support.paths import ENGINE_COMMAND
from tests.support.real_engine import free_port
from tests.support.service import OMNI

CONCURRENCIES = (1, 2, 4, 8, 16, 32)
_NUM_PAIRS, _STUDENT_T = 8, 2.365  # for a two-sided 95% interval
_LEAST_REQUESTS = 4
_SAMPLING = {"temperature": 1.0, "max_tokens": 8, "ignore_eos": True}


class _Vllm:
    """Real vLLM as turnbridge's child, on a port so that its own chat route can be reached too."""

    model = OMNI

    def __init__(self):
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        self.flags = (
            *("--engine-command", ENGINE_COMMAND, "--engine-port", port, "--"),
            *("--dtype=float32", f"--max-num-seqs={max(CONCURRENCIES)}"),
            '--limit-mm-per-prompt={"image":10,"audio":1,"video":0}',
            # At full size, a CPU would take minutes over the screenshots.
            '--mm-processor-kwargs={"size":{"shortest_edge":4096,"longest_edge":147456}}',
        )


class _Contest:
    def __init__(self, server, engine):
        self._server, self._engine, self._steps = server, engine, itertools.count()

    def _tail(self, modality):
        """New content every time, so that neither side is served from what the other left in vLLM's caches."""
        step = next(self._steps)
        if modality == "image":
            part = media.image_part(inputs.picture(step))
        else:
            part = media.audio_part(inputs.recording(step, 96_000))
        return [media.user(part, "Describe this.")]

    async def _open(self, is_bridged):
        if is_bridged:
            return Chat(self._server, await self._server.open_one(sampling=_SAMPLING), None)
        harness = Chat(self._server, servers.Rollout("", f"{self._engine.url}/v1", "none"), None)
        # What a trainer needs of this route, and turnbridge always keeps.
        harness.options = {"model": self._engine.model, "logprobs": True, "return_token_ids": True, **_SAMPLING}
        return harness

    async def _block(self, is_bridged, modality, concurrency, num_rollouts, num_turns):
        """The mean seconds of a rollout, from before it is opened, and the lengths of the first prompts."""
        waiting = iter([[self._tail(modality) for _ in range(num_turns)] for _ in range(num_rollouts)])
        seconds, prompts = [], set()

        async def work():
            for first, *rest in waiting:
                started = time.perf_counter()
                harness = await self._open(is_bridged)
                await harness.turn(first)
                prompts.add(harness.num_prompt_tokens)
                for tail in rest:
                    await harness.turn(tail)
                seconds.append(time.perf_counter() - started)
                require("sampled tokens", harness.num_sampled, num_turns * _SAMPLING["max_tokens"])
                if is_bridged and rest:
                    require("samples in a rollout", len((await self._server.held(harness.rollout)).samples), 1)

        await asyncio.gather(*(work() for _ in range(concurrency)))
        return np.mean(seconds), prompts

    async def pairs(self, num_pairs, *shape):
        """`[pair, (vLLM, turnbridge)]` seconds. The side that goes first alternates."""
        seconds = []
        for order in itertools.islice(itertools.cycle([(False, True), (True, False)]), num_pairs):
            blocks = {is_bridged: await self._block(is_bridged, *shape) for is_bridged in order}
            require("prompt tokens", blocks[True][1], blocks[False][1])
            seconds.append([blocks[False][0], blocks[True][0]])
        return np.array(seconds)


def interval(seconds):
    """The geometric mean of turnbridge's time over vLLM's, with its 95% confidence interval."""
    require("pairs", len(seconds), _NUM_PAIRS)
    logs = np.log(seconds[:, 1] / seconds[:, 0])
    margin = _STUDENT_T * logs.std(ddof=1) / np.sqrt(len(logs))
    return np.exp(logs.mean() + np.array([0, -margin, margin]))


def _row(name, concurrency, seconds, must_be_faster=False):
    ratio, low, high = interval(seconds)
    target = f"faster: {verdict(high < 1)}" if must_be_faster else f"no slower: {verdict(low <= 1)}"
    return [name, str(concurrency), *map(ms, seconds.mean(axis=0)), f"{ratio:.2f} ({low:.2f} to {high:.2f})", target]


async def serving(concurrencies=CONCURRENCIES):
    rows, engine = [], _Vllm()
    async with servers.turnbridge(engine) as server:
        contest = _Contest(server, engine)
        for modality in ("image", "audio"):
            await contest.pairs(1, modality, 4, 8, 1)  # the warm-up
            for concurrency in concurrencies:
                seconds = await contest.pairs(_NUM_PAIRS, modality, concurrency, max(concurrency, _LEAST_REQUESTS), 1)
                rows.append(_row(f"{modality} to text", concurrency, seconds))
        rows.append(_row("rollout of ten images", 1, await contest.pairs(_NUM_PAIRS, "image", 1, 2, 10), True))
    columns = ["request", "at once", "vLLM's chat", "turnbridge", "ratio (95% interval)", "target"]
    return [Table("serving", "Mean latency on real vLLM", columns, rows)]
