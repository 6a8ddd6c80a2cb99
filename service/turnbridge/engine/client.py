"""HTTP to one engine, over TCP or a Unix socket. Each media file's data is sent only when the engine lacks it."""

import asyncio
import time
import warnings
from collections import OrderedDict
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager
from typing import Any

import aiohttp
from aiohttp.connector import Connection
from blake3 import blake3
from msgspec import Struct

from turnbridge.concurrency import Pacer, offload
from turnbridge.engine.errors import may_want_data
from turnbridge.engine.protocol import (
    GENERATE,
    Chunk,
    EngineInfo,
    GenerateRequest,
    MediaMiss,
    Refusal,
    Unreachable,
    read_chunk,
    read_refusal,
    write_request,
)
from turnbridge.media import MediaFile
from turnbridge.metrics import Metrics
from turnbridge.wire.events import read_events

_KEEPALIVE = 3  # seconds; vLLM closes idle connections after 5
_LARGE_EVENT = 4096
"""An event with more bytes holds the prompt or the routing, and not only a few tokens."""
_MAX_SENT_FILES = 65536
_MISSES_BEFORE_BACKOFF = 8
_BACKOFF_SECONDS = 5.0

# aiohttp advises a thread for a large body. Writing it from the loop is one copy, and the thread would cost more.
warnings.filterwarnings("ignore", "Sending a large body directly", ResourceWarning)


class _Watched(aiohttp.BaseConnector):
    """Remembers its latest connection."""

    last_transport: asyncio.Transport | None = None

    async def connect(self, *args: Any, **kwargs: Any) -> Connection:
        connection = await super().connect(*args, **kwargs)
        self.last_transport = connection.transport
        return connection


class _Tcp(_Watched, aiohttp.TCPConnector):
    pass


class _Unix(_Watched, aiohttp.UnixConnector):
    pass


class EngineHttp:
    def __init__(self, url: str, api_key: str | None) -> None:
        self._connector: _Watched
        if url.startswith("unix:"):
            self._base = "http://localhost"
            self._connector = _Unix(url.removeprefix("unix:").removeprefix("//"), limit=0, keepalive_timeout=_KEEPALIVE)
        else:
            self._base = url.rstrip("/").removesuffix("/v1")  # the OpenAI base URL is what people have at hand
            self._connector = _Tcp(limit=0, keepalive_timeout=_KEEPALIVE)
        self._session = aiohttp.ClientSession(
            connector=self._connector,
            headers={"Content-Type": "application/json"} | ({"Authorization": f"Bearer {api_key}"} if api_key else {}),
            skip_auto_headers=("Accept-Encoding",),
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=10),
            read_bufsize=2**16,  # a reply that is not being read yet stays in the kernel's buffers
        )

    @property
    def last_transport(self) -> asyncio.Transport | None:
        """The connection that the latest request went over."""
        return self._connector.last_transport

    async def close(self) -> None:
        await self._session.close()

    @asynccontextmanager
    async def open(
        self, path: str, body: bytes | None = None, headers: dict[str, str] | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """A 200 response. Leaving before its end closes the connection, which stops the engine's work."""
        method = "GET" if body is None else "POST"
        try:
            async with self._session.request(
                method, self._base + path, data=body, headers=headers, allow_redirects=False
            ) as response:
                if response.status != 200:
                    raise read_refusal(response.status, await response.read())
                yield response
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError) as error:
            raise Unreachable(f"{type(error).__name__}: {error}"[:300]) from error

    async def fetch(self, path: str, body: bytes | None = None, headers: dict[str, str] | None = None) -> bytes:
        async with self.open(path, body, headers) as response:
            return await response.read()


class SentMedia:
    """Our guess at which files one run of an engine has cached. A wrong guess costs one more request."""

    def __init__(self) -> None:
        self.sizes: OrderedDict[str, int] = OrderedDict()
        """The size of each file's data URL, by its hash."""
        self._num_misses = 0
        self._send_all_until = 0.0

    def lacks(self, hashes: Iterable[str]) -> list[str]:
        sends_all = time.monotonic() < self._send_all_until
        return [key for key in dict.fromkeys(hashes) if sends_all or key not in self.sizes]

    def accepted(self, sizes: dict[str, int], *, by_hash: bool) -> None:
        for key, size in sizes.items():
            self.sizes[key] = size
            self.sizes.move_to_end(key)
        while len(self.sizes) > _MAX_SENT_FILES:
            self.sizes.popitem(last=False)
        if by_hash:
            self._num_misses = 0

    def missed(self, refusal: Refusal) -> None:
        """After a pause each rollout misses once. Many misses with no hit between them mean that nothing is cached."""
        self._num_misses += 1
        if "missing field `url`" in refusal.message:  # vLLM's Rust frontend never takes a hash alone
            self._send_all_until = float("inf")
        elif self._num_misses >= _MISSES_BEFORE_BACKOFF:
            self._num_misses = 0
            self._send_all_until = max(self._send_all_until, time.monotonic() + _BACKOFF_SECONDS)


class Session(Struct, frozen=True, kw_only=True):
    """What the engine is told of the rollout and the request that a call is made for."""

    rollout_id: str
    group: str | None = None
    adapter: str | None = None
    cache_salt: str | None = None
    priority: int | None = None
    trace: dict[str, str] = {}
    """W3C trace context headers."""
    stream: bool = False


class EngineClient:
    def __init__(self, url: str, api_key: str | None, metrics: Metrics) -> None:
        self.http = EngineHttp(url, api_key)
        self.sent_media = SentMedia()
        self._metrics = metrics
        self._calls, self._replies = Pacer(), Pacer()

    async def generate(
        self, request: GenerateRequest, files: Sequence[MediaFile], session: Session, info: EngineInfo
    ) -> AsyncGenerator[Chunk]:
        """The reply's chunks. Media that is not in `files` is sent as its hash. Raises `EngineFailure`."""
        await self._calls.wait()  # after a pause, all held turns come at once
        sent_media = self.sent_media
        body, sizes = await offload(sum(len(file.data) for file in files), _write, request, files, session, info)
        del files  # the body holds them now
        saved = {item.hash: sent_media.sizes.get(item.hash, 0) for item in request.media if item.hash not in sizes}
        if sizes:
            self._metrics.media_sent.inc(sum(sizes.get(item.hash, 0) for item in request.media))
        try:
            async with self.http.open(GENERATE, body, _headers(session, info)) as response:
                if not session.stream:
                    await self._replies.wait()
                    yield read_chunk(await response.read(), request)
                else:
                    has_ended = False
                    async for _, data in read_events(response.content.iter_any()):
                        if len(data) > _LARGE_EVENT:
                            await self._replies.wait()
                        elif data.strip() == b"[DONE]":
                            continue
                        chunk = read_chunk(data, request)
                        has_ended |= chunk.finish_reason is not None
                        yield chunk
                    if not has_ended:
                        raise Unreachable("the stream ended before the reply")
        except Refusal as refusal:
            if saved and may_want_data(refusal):
                sent_media.missed(refusal)
                raise MediaMiss from refusal
            raise
        if request.media:
            sent_media.accepted(saved | sizes, by_hash=bool(saved))
            self._metrics.media_saved.inc(sum(saved.get(item.hash, 0) for item in request.media))


def _write(
    request: GenerateRequest, files: Sequence[MediaFile], session: Session, info: EngineInfo
) -> tuple[bytes, dict[str, int]]:
    """The request's body, and the size of each data URL in it."""
    urls = {file.hash: file.url for file in files}
    given = {"model": session.adapter or info.model, "cache_salt": session.cache_salt, "priority": session.priority}
    fields: dict[str, Any] = {key: value for key, value in given.items() if value is not None}
    if session.stream:
        fields |= {"stream": True, "stream_options": {"include_usage": True}}
    return write_request(request, urls, fields), {key: len(url) for key, url in urls.items()}


def _headers(session: Session, info: EngineInfo) -> dict[str, str]:
    headers = session.trace | {"X-Session-ID": session.rollout_id}
    if info.num_ranks > 1:
        sharer = session.group or session.rollout_id
        headers["X-data-parallel-rank"] = str(int.from_bytes(blake3(sharer.encode()).digest(8)) % info.num_ranks)
    return headers
