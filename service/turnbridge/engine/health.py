"""Finds out what an engine serves and which flags it runs with, and keeps that current through restarts."""

import asyncio
import logging
import re
from contextlib import suppress
from typing import TypeVar

import msgspec
from msgspec import Struct, structs

from turnbridge.engine.client import EngineClient, EngineHttp, SentMedia
from turnbridge.engine.errors import PAUSED, explain
from turnbridge.engine.protocol import (
    GENERATE,
    ONE_TOKEN,
    Chunk,
    EngineFailure,
    EngineInfo,
    GenerateRequest,
    Refusal,
    Unreachable,
    read_chunk,
    write_request,
)
from turnbridge.errors import EngineError
from turnbridge.logs import fields
from turnbridge.metrics import Metrics
from turnbridge.render import Renderer
from turnbridge.settings import Settings
from turnbridge.wire.sampling import Sampling

log = logging.getLogger(__name__)

T = TypeVar("T")

_POLL = 1.0
_PAUSED_POLL = 0.2
_HEALTH_TIMEOUT = 10
_PAUSED_POLL_TIMEOUT = 60
_PROBE_TIMEOUT = 3600  # its token waits in the engine's queue, behind the turns of other replicas
# Many scripts, so that two vocabularies differ on it, and no sense, so that no model is sure of the next token.
_TEXT = "Vocabulary: naïve façade, 中文分词, русский, العربية 🙂\n\tdef f(x): return x**20471  # zebra of the"
_RANK = re.compile(rb'^vllm:num_requests_running\{[^}]*\bengine="(\d+)"', re.MULTILINE)
_STOP_LIMIT = re.compile(r"Too many stop strings.*max number is (\d+)")
_MANY_STOPS = [f"<stop {number}>" for number in range(1025)]


class Engine:
    """One vLLM server.

    A restart can change its flags, so `info` is trusted only as long as one kept-alive connection to it stays open.
    """

    def __init__(self, url: str, renderer: Renderer, settings: Settings, metrics: Metrics) -> None:
        self.client = EngineClient(url, settings.engine_api_key, metrics)
        self.problem = "The engine has not been reached yet."
        self._renderer = renderer
        self._num_ranks = settings.engine_ranks
        self._http = self.client.http
        self._watch = EngineHttp(url, settings.engine_api_key)
        self._info: EngineInfo | None = None
        self._connection: asyncio.Transport | None = None
        self._probing: asyncio.Task[EngineInfo] | None = None
        self._waiting: asyncio.Task[None] | None = None
        self._monitor = asyncio.create_task(self._run())

    async def close(self) -> None:
        tasks = [task for task in (self._monitor, self._probing, self._waiting) if task]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self._http.close()
        await self._watch.close()

    @property
    def info(self) -> EngineInfo | None:
        if self._info and self._connection and self._connection.is_closing():
            self.forget("The connection to the engine was closed.")
        return self._info

    def forget(self, problem: str) -> None:
        self._info = None
        if problem != self.problem:
            log.warning("engine not ready", extra=fields(cause=problem))
        self.problem = problem

    async def probed(self) -> EngineInfo:
        """`info`, after a probe if one is needed. Raises what the probe ran into: `EngineFailure` or `EngineError`."""
        if info := self.info:
            return info
        if self._probing is None or self._probing.done():
            self._probing = asyncio.create_task(self._refresh())
            self._probing.add_done_callback(lambda task: task.cancelled() or task.exception())
        return await asyncio.shield(self._probing)

    async def until_resumed(self, model: str) -> None:
        """One small request polls for all held turns, rather than each sending its whole prompt again and again."""
        if self._waiting is None or self._waiting.done():
            self._waiting = asyncio.create_task(self._poll_paused(model))
        await asyncio.shield(self._waiting)

    async def _poll_paused(self, model: str) -> None:
        with suppress(Unreachable, EngineError, TimeoutError):  # the held turns will run into the same failure
            while True:
                try:
                    async with asyncio.timeout(_PAUSED_POLL_TIMEOUT):
                        await _one_token(self._http, self._renderer, model)
                    return
                except Refusal as error:
                    if error.status not in PAUSED:
                        return
                await asyncio.sleep(_PAUSED_POLL)

    async def _refresh(self) -> EngineInfo:
        try:
            connection = await self._ping(self._watch)
            try:
                async with asyncio.timeout(_PROBE_TIMEOUT):
                    info = await self._probe_while_pinging()
            except TimeoutError:
                raise Refusal(503, "no token came") from None
        except (EngineFailure, EngineError) as error:
            self.forget(explain(error))
            raise
        self._info, self._connection, self.problem = info, connection, ""
        self.client.sent_media = SentMedia()
        log.info("engine ready", extra=fields(**structs.asdict(info)))
        return info

    async def _probe_while_pinging(self) -> EngineInfo:
        """The pings keep the watched connection open while the engine is busy, and end the wait if it dies."""
        probing = asyncio.create_task(_probe(self._http, self._renderer, self._num_ranks))
        probing.add_done_callback(lambda task: task.cancelled() or task.exception())
        try:
            while not (await asyncio.wait([probing], timeout=_POLL))[0]:
                self.forget("The engine is up, and has not yet answered a request for one token.")
                await self._ping(self._watch)
            return probing.result()
        finally:
            probing.cancel()

    async def is_alive(self) -> bool:
        """Asks now. vLLM's frontend outlives a dead engine core for a while, and answers 500 to every request."""
        try:
            await self._ping(self._http)
        except Unreachable as error:
            self.forget(explain(error))
            return False
        return True

    async def _ping(self, http: EngineHttp) -> asyncio.Transport | None:
        """The connection that it went over, unless the server does not keep connections alive."""
        try:
            async with asyncio.timeout(_HEALTH_TIMEOUT):
                await http.fetch("/health")
        except TimeoutError:
            raise Unreachable("/health did not answer") from None
        except Refusal as error:
            raise Unreachable(f"/health answered {error.status}") from error
        transport = http.last_transport
        return None if transport is None or transport.is_closing() else transport

    async def _run(self) -> None:
        while True:
            try:
                await (self._ping(self._watch) if self.info else self.probed())
            except (EngineFailure, EngineError) as error:
                self.forget(explain(error))
            await asyncio.sleep(_POLL)


class _Model(Struct):
    id: str
    max_model_len: int | None = None
    parent: str | None = None


class _Models(Struct):
    data: list[_Model]


class _Tokenized(Struct):
    tokens: list[int]


def _read(body: bytes, shape: type[T], path: str) -> T:
    try:
        return msgspec.json.decode(body, type=shape)
    except (ValueError, RecursionError) as error:
        raise EngineError(f"The engine's {path} cannot be read: {error}") from error


async def _probe(http: EngineHttp, renderer: Renderer, num_ranks: int | None) -> EngineInfo:
    models = _read(await http.fetch("/v1/models"), _Models, "/v1/models").data
    model = next((model for model in models if model.parent is None), None)
    if model is None or not model.max_model_len:
        raise EngineError("The engine's /v1/models lists no model with a max_model_len.")
    await _check_vocabulary(http, renderer, model.id)
    chunk = await _one_token(http, renderer, model.id)
    if chunk.finish_reason == "abort":
        raise Refusal(503, "the request was aborted")
    if not chunk.logprobs:
        raise EngineError("The engine sent no token when asked for one.")
    return EngineInfo(
        model=model.id,
        context_length=model.max_model_len,
        # With one candidate left, its logprob is 0 only if it is taken after truncation.
        logprobs_mode="processed_logprobs" if abs(chunk.logprobs[0]) < 1e-6 else "raw_logprobs",
        has_routing=chunk.rows is not None,
        has_sampling_mask=chunk.sampling_mask is not None,
        num_ranks=num_ranks or await _count_ranks(http),
        max_stop_strings=await _find_stop_limit(http, renderer, model.id),
    )


async def _one_token(http: EngineHttp, renderer: Renderer, model: str, sampling: Sampling = ONE_TOKEN) -> Chunk:
    request = GenerateRequest(token_ids=renderer.encode(_TEXT[-32:]), sampling=sampling)
    return read_chunk(await http.fetch(GENERATE, write_request(request, {}, {"model": model})), request)


async def _find_stop_limit(http: EngineHttp, renderer: Renderer, model: str) -> int | None:
    """vLLM names its limit when it refuses a request with too many."""
    try:
        await _one_token(http, renderer, model, structs.replace(ONE_TOKEN, stop=_MANY_STOPS))
    except Refusal as refusal:
        return int(found[1]) if (found := _STOP_LIMIT.search(refusal.message)) else None
    return None


async def _check_vocabulary(http: EngineHttp, renderer: Renderer, model: str) -> None:
    text = _TEXT + renderer.decode(renderer.stop_token_ids) + "".join(renderer.banned_words)
    body = msgspec.json.encode({"model": model, "prompt": text, "add_special_tokens": False})
    if _read(await http.fetch("/tokenize", body), _Tokenized, "/tokenize").tokens != renderer.encode(text):
        raise EngineError(f"The engine serves {model}, whose vocabulary is not this model's.")


async def _count_ranks(http: EngineHttp) -> int:
    """Ranks are pinned only where one server has them all, which is when they count from 0."""
    try:
        ranks = {int(rank) for rank in _RANK.findall(await http.fetch("/metrics"))}
    except Refusal:
        return 1
    return len(ranks) if ranks == set(range(len(ranks) or 1)) else 1
