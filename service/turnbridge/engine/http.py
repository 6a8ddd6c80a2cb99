"""HTTP to the engine, over TCP or a Unix socket."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import aiohttp
from aiohttp.connector import Connection

from turnbridge.engine.wire import refusal
from turnbridge.payload import JsonBody

GENERATE = "/inference/v1/generate"
_KEEPALIVE = 3  # seconds; vLLM closes idle connections after 5


class Unreachable(Exception):
    """The connection failed or broke."""


class _Watched(aiohttp.BaseConnector):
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
            read_bufsize=2**16,  # an answer that waits its turn stays in the kernel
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
        data = None if body is None else JsonBody(body)
        try:
            async with self._session.request(
                method, self._base + path, data=data, headers=headers, allow_redirects=False
            ) as response:
                if response.status != 200:
                    raise refusal(response.status, await response.read())
                yield response
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError) as error:
            raise Unreachable(f"{type(error).__name__}: {error}"[:300]) from error

    async def fetch(self, path: str, body: bytes | None = None, headers: dict[str, str] | None = None) -> bytes:
        async with self.open(path, body, headers) as response:
            return await response.read()


async def read_events(response: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
    """The data of each server-sent event. The first and last can be megabytes long, which `readline` refuses."""
    pending: list[bytes] = []
    async for received in response.content.iter_any():
        *lines, rest = received.split(b"\n")
        for line in lines:
            event, pending = b"".join([*pending, line]), []
            if event.startswith(b"data:") and not event.rstrip().endswith(b"[DONE]"):
                yield event[5:]
        pending.append(rest)
