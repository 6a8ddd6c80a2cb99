"""One call to the generate route, with each file's data sent only when the engine lacks it."""

from collections.abc import Awaitable, Callable

from blake3 import blake3
from msgspec import Struct

from turnbridge.engine.health import EngineHealth
from turnbridge.engine.http import GENERATE, EngineHttp, Unreachable, read_events
from turnbridge.engine.media_cache import SentMedia
from turnbridge.engine.refusals import may_want_data
from turnbridge.engine.wire import Refusal, content_part, read_chunk, request_body
from turnbridge.metrics import Metrics
from turnbridge.pacing import Pacer
from turnbridge.render import Renderer
from turnbridge.rollout.exchange import Chunk, EngineFacts, Query
from turnbridge.settings import Settings
from turnbridge.wire.rollouts import RolloutOptions

_LARGE_EVENT = 4096
"""More than a few tokens: the prompt or the routing."""


class Caller(Struct, frozen=True):
    """On whose behalf the engine is called."""

    rollout_id: str
    options: RolloutOptions
    trace: dict[str, str]
    """W3C trace context headers."""
    url_of: Callable[[str], Awaitable[bytes]]
    """A file's data URL, by its hash."""
    stream: bool


class Engine:
    def __init__(self, url: str, renderer: Renderer, settings: Settings, metrics: Metrics) -> None:
        self.health = EngineHealth(url, renderer, settings)
        self.http = EngineHttp(url, settings.engine_api_key)
        self._metrics = metrics
        self._sent = SentMedia(0)
        self._calls, self._answers = Pacer(), Pacer()

    async def close(self) -> None:
        await self.health.close()
        await self.http.close()

    async def generate(
        self, query: Query, facts: EngineFacts, caller: Caller, receive: Callable[[Chunk], None], *, with_data: bool
    ) -> None:
        """Raises `Refusal` or `Unreachable`. `with_data` sends every file, cached or not."""
        await self._calls.wait()  # after a pause, all held turns come at once
        if self._sent.epoch != self.health.epoch:
            self._sent = SentMedia(self.health.epoch)
        sent = self._sent
        items = [(item.modality, item.hash) for item in query.media]
        cached = {} if with_data else {key: size for _, key in items if (size := sent.size_if_cached(key))}
        parts, sizes = [], []
        for modality, key in items:
            url = None if key in cached else await caller.url_of(key)
            parts.append(content_part(modality, key, url))
            sizes.append((key, len(url) if url else cached[key]))
        url = None
        self._metrics.media_sent.inc(sum(size for key, size in sizes if key not in cached))
        try:
            await self._call(query, parts, facts, caller, receive)
        except Refusal as error:
            if not cached or not self._wants_data(error, sent):
                raise
        else:
            sent.accepted(sizes, by_hash=bool(cached))
            self._metrics.media_saved.inc(sum(size for key, size in sizes if key in cached))
            return
        await self.generate(query, facts, caller, receive, with_data=True)

    def _wants_data(self, error: Refusal, sent: SentMedia) -> bool:
        if "missing field `url`" in error.message:
            sent.refuses_hashes()
        elif may_want_data(error):
            sent.missed()
        else:
            return False
        self._metrics.retries.labels("media_miss").inc()
        return True

    async def _call(
        self, query: Query, parts: list[bytes], facts: EngineFacts, caller: Caller, receive: Callable[[Chunk], None]
    ) -> None:
        body = request_body(query, parts, _request_fields(facts, caller))
        parts.clear()
        async with self.http.open(GENERATE, body, _headers(facts, caller)) as response:
            if not caller.stream:
                await self._answers.wait()
                receive(read_chunk(await response.read(), query.expected))
                return
            has_ended = False
            async for event in read_events(response):
                if len(event) > _LARGE_EVENT:
                    await self._answers.wait()
                chunk = read_chunk(event, query.expected)
                has_ended |= chunk.finish_reason is not None
                receive(chunk)
            if not has_ended:
                raise Unreachable("the stream ended before the reply")


def _request_fields(facts: EngineFacts, caller: Caller) -> dict[str, object]:
    options = caller.options
    fields = {"model": options.adapter or facts.model, "cache_salt": options.cache_salt, "priority": options.priority}
    streaming = {"stream": True, "stream_options": {"include_usage": True}} if caller.stream else {}
    return {key: value for key, value in fields.items() if value is not None} | streaming


def _headers(facts: EngineFacts, caller: Caller) -> dict[str, str]:
    headers = caller.trace | {"X-Session-ID": caller.rollout_id}
    if facts.num_ranks > 1:
        sharer = caller.options.group or caller.rollout_id
        headers["X-data-parallel-rank"] = str(int.from_bytes(blake3(sharer.encode()).digest(8)) % facts.num_ranks)
    return headers
