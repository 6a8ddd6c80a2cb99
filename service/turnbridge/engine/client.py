"""Generate calls to one engine. Each media file's data is sent only when the engine lacks it."""

import asyncio
import math
import time
from collections import Counter, OrderedDict
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, Sequence
from contextlib import aclosing, suppress
from itertools import pairwise
from typing import Any

import msgspec
from blake3 import blake3
from msgspec import Struct, structs

from turnbridge.budget import FREE, UNCOUNTED, Hold
from turnbridge.concurrency import Pacer, offload
from turnbridge.engine.answers import read_streamed, read_whole
from turnbridge.engine.errors import is_over_decode_limit, may_want_data
from turnbridge.engine.protocol import (
    GENERATE,
    Chunk,
    EngineFailure,
    EngineInfo,
    GenerateRequest,
    MediaMiss,
    Refusal,
    TooMuchMedia,
    write_request,
)
from turnbridge.engine.sockets import KEEPALIVE, EngineHttp, ReadAhead
from turnbridge.media import MediaFile
from turnbridge.metrics import Metrics
from turnbridge.wire.arrays import Buffer

_PING_AFTER = 2
_MAX_PINNED, _PINNED_SECONDS = 4096, 600
_DECODE_BUDGET = 600_000_000 // 4
"""The pixels to send in one request. By default vLLM decodes at most 716 MB, at 4 bytes a pixel."""
_PIECE = 2**20
_MAX_SENT_FILES = 65536
_MISSES_BEFORE_BACKOFF = 8
_BACKOFF_SECONDS = 5.0


class Session(Struct, frozen=True, kw_only=True):
    """What the engine is told of the rollout and the request that a call is made for."""

    rollout_id: str
    group: str | None = None
    adapter: str | None = None
    cache_salt: str | None = None
    media_suffix: str = ""
    """Added to each file's name. The engine also caches what its weights made of a file under that name."""
    priority: int | None = None
    trace: dict[str, str] = {}
    """W3C trace context headers."""
    stream_interval: int | None = None
    """How many tokens each chunk of a streamed reply has. None asks for the reply whole."""


class Channel:
    """Connections that lead to one media cache, and our guess at what it holds. A wrong guess costs one request."""

    def __init__(self, http: EngineHttp, metrics: Metrics) -> None:
        self.http = http
        self.num_calls = 0
        self.last_call = self.last_request = time.monotonic()
        self.pinging: asyncio.Task[None] | None = None
        self._metrics = metrics
        self._calls, self._replies = Pacer(), Pacer()
        self.forget_media()

    def forget_media(self) -> None:
        self._sizes: OrderedDict[str, int] = OrderedDict()
        """The size of each cached file's data URL, by its name."""
        self._num_misses = 0
        self._send_all_until = 0.0

    def lacks(self, hashes: Iterable[str], session: Session) -> list[str]:
        sends_all = time.monotonic() < self._send_all_until
        return [key for key in dict.fromkeys(hashes) if sends_all or key + session.media_suffix not in self._sizes]

    async def fill_cache(
        self, request: GenerateRequest, files: list[MediaFile], session: Session, info: EngineInfo, max_files: float
    ) -> list[MediaFile]:
        """Sends files ahead in batches that the engine can decode, and returns those that are left for the call itself.

        Each batch goes with the start of the prompt, as far as its last file, so its prefill is not wasted either.
        """
        if len(files) < 2 or self._send_all_until == math.inf:
            return files
        uses, batches, room = Counter(item.hash for item in request.media), [list[MediaFile]()], _DECODE_BUDGET
        for file in files:
            room -= (pixels := file.num_pixels * uses[file.hash])
            if batches[-1] and (room < 0 or len(batches[-1]) >= max_files):
                batches.append([])
                room = _DECODE_BUDGET - pixels
            batches[-1].append(file)
        if len(batches) > 1:
            ids = [*msgspec.json.decode(b"[%s]" % request.history[:-1]), *request.token_ids]
            places = [at for at, id in enumerate(ids) if id in request.placeholder_ids]
            hashes = [item.hash for item in request.media]
            for batch, following in pairwise(batches):
                count = hashes.index(following[0].hash)
                start = request.preparation(ids[: places[count]], count)
                async with aclosing(self.generate(start, batch, session, info)) as chunks:
                    async for _ in chunks:
                        pass
        return batches[-1]

    async def generate(
        self,
        request: GenerateRequest,
        files: Sequence[MediaFile],
        session: Session,
        info: EngineInfo,
        hold: Hold = UNCOUNTED,
    ) -> AsyncGenerator[Chunk]:
        """The reply's chunks. Media that is not in `files` is sent by name alone. Raises `EngineFailure`.

        `hold` comes with room for the request, and is released once that is written. It then takes room for the
        answer, and still has that at the end. A call that only prepares another runs in that call's room.
        """
        await self._calls.wait()  # after a pause, all held turns come at once
        body, sent = await offload(sum(len(file.data) for file in files), _write, request, files, session, info)
        del files  # the body holds them now
        suffix = session.media_suffix
        saved = {item.hash: self._sizes.get(item.hash + suffix, 0) for item in request.media if item.hash not in sent}
        if sent:
            self._metrics.media_sent.inc(sum(sent.get(item.hash, 0) for item in request.media))
        if self.pinging:  # or the call would open a second connection, which may lead to another cache
            await asyncio.wait([self.pinging])
        self.num_calls += 1
        try:
            opening = self.http.open(GENERATE, _poured(body, hold), _headers(session, info, len(body)), hold)
            del body
            async with opening as response:
                if session.stream_interval:
                    async with aclosing(read_streamed(response, request, info, hold, self._replies)) as chunks:
                        async for chunk in chunks:
                            yield chunk
                else:
                    yield await read_whole(response, request, hold, self._replies)
        except Refusal as refusal:
            if is_over_decode_limit(refusal):
                if len(sent) > 1 and self._send_all_until != math.inf:
                    raise TooMuchMedia(len(sent)) from refusal
            elif saved and may_want_data(refusal):
                self._missed(refusal)
                raise MediaMiss from refusal
            raise
        finally:
            self.num_calls -= 1
            self.last_call = self.last_request = time.monotonic()
        if request.media:
            self._accepted({key + suffix: size for key, size in (saved | sent).items()})
        if saved:
            self._num_misses = 0
            self._metrics.media_hits.inc()
            self._metrics.media_saved.inc(sum(saved.get(item.hash, 0) for item in request.media))

    def _accepted(self, sizes: dict[str, int]) -> None:
        for name, size in sizes.items():
            self._sizes[name] = size
            self._sizes.move_to_end(name)
        while len(self._sizes) > _MAX_SENT_FILES:
            self._sizes.popitem(last=False)

    def _missed(self, refusal: Refusal) -> None:
        """After a pause each rollout misses once. Many misses with no hit between them mean that nothing is cached."""
        self._num_misses += 1
        if "missing field `url`" in refusal.message:  # vLLM's Rust frontend never takes a name alone
            self._send_all_until = math.inf
        elif self._num_misses >= _MISSES_BEFORE_BACKOFF:
            self._num_misses = 0
            self._send_all_until = max(self._send_all_until, time.monotonic() + _BACKOFF_SECONDS)

    async def ping(self) -> None:
        with suppress(EngineFailure, TimeoutError):
            async with asyncio.timeout(KEEPALIVE):
                await self.http.fetch("/health")
        self.pinging, self.last_request = None, time.monotonic()


class Channels:
    """An engine's channels. Most engines need only the shared one.

    With several API processes on one socket, each has its own media cache, and a connection stays with one of them. A
    rollout with media then gets a connection of its own, which pings keep open between its turns.
    """

    def __init__(self, url: str, api_key: str | None, ahead: ReadAhead, metrics: Metrics) -> None:
        self._open: Callable[[], Channel] = lambda: Channel(EngineHttp(url, api_key, ahead), metrics)
        self.shared = self._open()
        self._pinned: dict[str, Channel] = {}

    def pinned(self, rollout_id: str) -> Channel:
        if rollout_id not in self._pinned and len(self._pinned) < _MAX_PINNED:
            self._pinned[rollout_id] = self._open()
        channel = self._pinned.get(rollout_id, self.shared)
        channel.last_call = time.monotonic()
        return channel

    def release(self, rollout_id: str) -> None:
        if channel := self._pinned.get(rollout_id):
            channel.last_call = -math.inf

    def all(self) -> list[Channel]:
        return [self.shared, *self._pinned.values()]

    async def keep_alive(self) -> None:
        """Call it every second."""
        for rollout_id, channel in list(self._pinned.items()):
            if channel.num_calls or channel.pinging:
                continue
            if channel.last_call < time.monotonic() - _PINNED_SECONDS:
                await self._pinned.pop(rollout_id).http.close()
            elif channel.last_request < time.monotonic() - _PING_AFTER:
                channel.pinging = asyncio.create_task(channel.ping())

    async def close(self) -> None:
        for channel in self.all():
            if channel.pinging:
                channel.pinging.cancel()
            await channel.http.close()


def _write(
    request: GenerateRequest, files: Sequence[MediaFile], session: Session, info: EngineInfo
) -> tuple[bytes, dict[str, int]]:
    """The request's body, and the size of each data URL in it."""
    urls = {file.hash: file.url for file in files}
    given = {"model": session.adapter or info.model, "cache_salt": session.cache_salt, "priority": session.priority}
    fields: dict[str, Any] = {key: value for key, value in given.items() if value is not None}
    if session.stream_interval:
        fields |= {"stream": True, "stream_options": {"include_usage": True}}
        request = structs.replace(request, stream_interval=session.stream_interval)
    return write_request(request, urls, fields, session.media_suffix), {key: len(url) for key, url in urls.items()}


def _poured(body: bytes, hold: Hold) -> bytes | AsyncIterator[Buffer]:
    """aiohttp keeps a body until its answer has come, which can take minutes. An iterator lets go once it has ended."""

    async def pieces() -> AsyncIterator[Buffer]:
        for at in range(0, len(body), _PIECE):
            yield memoryview(body)[at : at + _PIECE]
        hold.release()

    if len(body) > FREE:
        return pieces()
    hold.release()
    return body


def _headers(session: Session, info: EngineInfo, body_size: int) -> dict[str, str]:
    headers = session.trace | {"X-Session-ID": session.rollout_id, "Content-Length": str(body_size)}
    if info.num_ranks > 1:
        sharer = session.group or session.rollout_id
        headers["X-data-parallel-rank"] = str(int.from_bytes(blake3(sharer.encode()).digest(8)) % info.num_ranks)
    return headers
