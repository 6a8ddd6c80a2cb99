"""turnbridge against the engine's own chat route, in alternating pairs on one real vLLM or vllm-omni."""

import asyncio
import io
import itertools
import time
import wave

import numpy as np
import pybase64

from benchmarks import inputs, servers
from benchmarks.processes import require
from benchmarks.real_vllm import SMALL_IMAGES, TRAINING, Vllm
from benchmarks.report import Table, ms, verdict
from tests.support import media, speech_engine
from tests.support.real_engine import ENGINES, SMOLVLM
from tests.support.service import OMNI

CONCURRENCIES = (1, 2, 4, 8, 16, 32)
TARGET = 1.02
STUDENT_T = {2: 12.706, 4: 3.182, 8: 2.365, 16: 2.131, 32: 2.040}  # for a two-sided 95% interval, by the pairs
_REPLY_TOKENS = 8
_BATCH = f"--max-num-seqs={max(CONCURRENCIES)}"
_NUM_FRAMES = 8
_TALKER_SAMPLING = {"temperature": 1.0, "min_tokens": _NUM_FRAMES + 1, "max_tokens": _NUM_FRAMES + 1}
_NUM_SAMPLES = 1920 * _NUM_FRAMES - 555


class _VllmOmni(Vllm):
    """With the speech plug-in. A seed does not fix speech, so its number of frames is fixed."""

    def __init__(self):
        super().__init__(speech_engine.MODEL, _REPLY_TOKENS, command=speech_engine.program("turnbridge-speech"))
        self.rollout_options["speech"] = {"sampling": _TALKER_SAMPLING}
        self.bridged_fields = {"modalities": ["text", "audio"], "audio": {"voice": "ethan", "format": "wav"}}
        stages = [self.sampling | {"logprobs": 0}, _TALKER_SAMPLING, {"temperature": 0.0, "max_tokens": 32768}]
        self.direct_fields = {"model": self.model, **TRAINING, "sampling_params_list": stages, **self.bridged_fields}

    def check(self, reply):
        with wave.open(io.BytesIO(pybase64.b64decode(reply["audio"]["data"]))) as sound:
            require("samples of speech", sound.getnframes(), _NUM_SAMPLES)


def _screenshot(step):
    return media.image_part(inputs.picture(step))


def _small_image(step):
    return media.image_part(media.noise_image(step, (384, 384)))


def _recording(step):
    return media.audio_part(inputs.recording(step, 96_000))


class _Contest:
    """A block has as many requests as run at once, and at least `least_requests`."""

    def __init__(self, server, engine, num_pairs, least_requests=4):
        self._server, self._engine, self._steps = server, engine, itertools.count()
        self._num_pairs, self._least_requests = num_pairs, least_requests

    async def _block(self, is_bridged, make_part, concurrency, num_rollouts, num_turns):
        """A rollout's mean seconds from before it is opened, turnbridge's CPU for one, and the first prompts' lengths.

        The content is new every time, so that neither side is served from what the other left in vLLM's caches.
        """
        tails = ([media.user(make_part(step), "Describe this.")] for step in self._steps)
        waiting = iter([[*itertools.islice(tails, num_turns)] for _ in range(num_rollouts)])
        seconds, prompts, harnesses = [], set(), []

        async def work():
            for first, *rest in waiting:
                started = time.perf_counter()
                harnesses.append(harness := await self._engine.chat(self._server, is_bridged))
                await harness.turn(first)
                prompts.add(harness.num_prompt_tokens)
                for tail in rest:
                    await harness.turn(tail)
                seconds.append(time.perf_counter() - started)

        cpu = await self._server.meter.cpu_of(asyncio.gather(*(work() for _ in range(concurrency))))
        for harness in harnesses:
            require("sampled tokens", harness.num_sampled, num_turns * _REPLY_TOKENS)
            self._engine.check(harness.history[-1])
            if is_bridged and num_turns > 1:
                require("samples in a rollout", len((await self._server.held(harness.rollout)).samples), 1)
        return np.mean(seconds), cpu / num_rollouts, prompts

    async def _pairs(self, num_pairs, *shape):
        """`[pair, (the engine's seconds, turnbridge's, turnbridge's CPU)]`. The side that goes first alternates."""
        pairs = []
        for order in itertools.islice(itertools.cycle([(False, True), (True, False)]), num_pairs):
            blocks = {is_bridged: await self._block(is_bridged, *shape) for is_bridged in order}
            require("prompt tokens", blocks[True][2], blocks[False][2])
            pairs.append([blocks[False][0], *blocks[True][:2]])
        return np.array(pairs)

    async def single_turns(self, name, make_part, concurrencies):
        await self._pairs(1, make_part, 4, 2 * self._least_requests, 1)  # the warm-up
        rows = []
        for concurrency in concurrencies:
            pairs = await self._pairs(
                self._num_pairs, make_part, concurrency, max(concurrency, self._least_requests), 1
            )
            rows.append(table_row(name, concurrency, pairs))
        return rows

    async def ten_images(self):
        pairs = await self._pairs(self._num_pairs, _screenshot, 1, 1, 10)
        return table_row("rollout of ten images", 1, pairs, must_be_faster=True)


def interval(seconds):
    """The geometric mean of turnbridge's time over the engine's, with its 95% confidence interval."""
    logs = np.log(seconds[:, 1] / seconds[:, 0])
    margin = STUDENT_T[len(logs)] * logs.std(ddof=1) / np.sqrt(len(logs))
    return np.exp(logs.mean() + np.array([0, -margin, margin]))


def table_row(name, concurrency, pairs, must_be_faster=False):
    ratio, low, high = interval(pairs)
    if must_be_faster:
        target = f"faster: {verdict(high < 1)}"
    else:
        target = "within the noise" if ratio > TARGET and low <= 1 else f"2%: {verdict(ratio <= TARGET)}"
    theirs, ours, cpu = map(ms, pairs.mean(axis=0))
    return [name, str(concurrency), theirs, ours, f"{ratio:.3f} ({low:.3f} to {high:.3f})", target, cpu]


def _columns(engine_name):
    chat = f"{engine_name}'s chat"
    return ["request", "at once", chat, "turnbridge", "ratio (95% interval)", "target", "turnbridge's CPU"]


async def serving(concurrencies=CONCURRENCIES, num_pairs=16):
    limits = '--limit-mm-per-prompt={"image":10,"audio":1,"video":0}'
    # At full size, a CPU would take minutes over the screenshots.
    engine = Vllm(OMNI, _REPLY_TOKENS, "--dtype=float32", _BATCH, limits, SMALL_IMAGES)
    async with servers.turnbridge(engine) as server:
        contest = _Contest(server, engine, num_pairs)
        rows = await contest.single_turns("image to text", _screenshot, concurrencies)
        rows += await contest.single_turns("audio to text", _recording, concurrencies)
        rows.append(await contest.ten_images())
    return [Table("serving", "Mean latency on real vLLM, with the tiny model", _columns("vLLM"), rows)]


async def smolvlm(concurrencies=(1, 8, 32), num_pairs=2):
    # A CPU without AVX-512 is several times slower in bfloat16.
    engine = Vllm(SMOLVLM, _REPLY_TOKENS, *ENGINES["smolvlm_engine"].flags, "--dtype=float32", _BATCH)
    async with servers.turnbridge(engine) as server:
        rows = await _Contest(server, engine, num_pairs, 2).single_turns("image to text", _screenshot, concurrencies)
    return [Table("smolvlm", "Mean latency on real vLLM, with SmolVLM", _columns("vLLM"), rows)]


async def speech(concurrencies=CONCURRENCIES, num_pairs=8):
    engine = _VllmOmni()
    async with servers.turnbridge(engine) as server:
        contest = _Contest(server, engine, num_pairs)
        rows = await contest.single_turns("image to speech", _small_image, concurrencies)
        rows += await contest.single_turns("audio to speech", _recording, concurrencies)
    return [Table("speech", "Mean latency on real vllm-omni", _columns("vllm-omni"), rows)]
