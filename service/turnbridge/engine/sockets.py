"""HTTP to one engine, over TCP or a Unix socket. An answer that is not wanted yet stays in the kernel's buffers."""

import asyncio
import socket
import warnings
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, cast
from weakref import WeakSet

import aiohttp
from aiohttp.client_proto import ResponseHandler
from aiohttp.connector import Connection

from turnbridge.budget import UNCOUNTED, Hold
from turnbridge.engine.answers import read_refusal
from turnbridge.engine.protocol import Unreachable
from turnbridge.wire.arrays import Buffer

KEEPALIVE = 4  # seconds; vLLM closes idle connections after 5
_ROOMY_SOCKETS, _SMALL_BUFFER = 256, 2**15
_READ_AHEAD, _SMALLEST_READ, _LARGEST_READ = 2**25, 2**13, 2**20

# aiohttp advises a thread for a large body. Writing it from the loop is one copy, and the thread would cost more.
warnings.filterwarnings("ignore", "Sending a large body directly", ResourceWarning)


class ReadAhead:
    """Sizes the reads of answers that the byte budget has no room for yet. All calls to one engine share it."""

    def __init__(self) -> None:
        self.num_calls = 0
        self.buffer = memoryview(bytearray(_LARGEST_READ))

    @property
    def size(self) -> int:
        return max(_READ_AHEAD // max(self.num_calls, 1), _SMALLEST_READ)


class _Reader(asyncio.BufferedProtocol):
    """Stands between a socket and aiohttp's protocol. The loop alone would take 256 KB from every socket at once."""

    def __init__(self, protocol: ResponseHandler, ahead: ReadAhead) -> None:
        self.hold = UNCOUNTED
        """That of the call whose answer is coming."""
        self._protocol, self._ahead = protocol, ahead

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._ahead.buffer if self.hold.is_held else self._ahead.buffer[: self._ahead.size]

    def buffer_updated(self, nbytes: int) -> None:
        self._protocol.data_received(bytes(self._ahead.buffer[:nbytes]))

    def eof_received(self) -> None:
        self._protocol.eof_received()

    def connection_lost(self, exc: Exception | None) -> None:
        self._protocol.connection_lost(exc)

    def pause_writing(self) -> None:
        self._protocol.pause_writing()

    def resume_writing(self) -> None:
        self._protocol.resume_writing()


class _Watched(aiohttp.BaseConnector):
    """Remembers its connections, and gives each a `_Reader`."""

    last_transport: asyncio.Transport | None = None
    protocols: WeakSet[ResponseHandler]
    ahead: ReadAhead

    async def connect(self, *args: Any, **kwargs: Any) -> Connection:
        connection = await super().connect(*args, **kwargs)
        transport, protocol = connection.transport, connection.protocol
        if transport and protocol is not None and protocol not in self.protocols:
            self.protocols.add(protocol)
            transport.set_protocol(_Reader(protocol, self.ahead))
        self.last_transport = transport
        return connection


class _Tcp(_Watched, aiohttp.TCPConnector):
    pass


class _Unix(_Watched, aiohttp.UnixConnector):
    pass


class EngineHttp:
    def __init__(self, url: str, api_key: str | None, ahead: ReadAhead) -> None:
        self._connector: _Watched
        self._sockets: WeakSet[socket.socket] = WeakSet()
        if url.startswith("unix:"):
            self._base = "http://localhost"
            self._connector = _Unix(url.removeprefix("unix:").removeprefix("//"), limit=0, keepalive_timeout=KEEPALIVE)
        else:
            self._base = url.rstrip("/").removesuffix("/v1")  # the OpenAI base URL is what people have at hand
            self._connector = _Tcp(limit=0, keepalive_timeout=KEEPALIVE, socket_factory=self._new_socket)
        self._connector.protocols, self._connector.ahead = WeakSet(), ahead
        self._session = aiohttp.ClientSession(
            connector=self._connector,
            headers={"Content-Type": "application/json"} | ({"Authorization": f"Bearer {api_key}"} if api_key else {}),
            skip_auto_headers=("Accept-Encoding",),
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=10),
            read_bufsize=_SMALLEST_READ // 2,  # an answer that is not being read yet stays in the kernel's buffers
        )

    def _new_socket(self, address: aiohttp.AddrInfoType) -> socket.socket:
        """The kernel lets each receive buffer grow to megabytes. Thousands that wait to be read would use them up."""
        self._sockets.add(made := socket.socket(*address[:3]))
        if len(self._sockets) > _ROOMY_SOCKETS:
            made.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _SMALL_BUFFER)
        return made

    @property
    def last_transport(self) -> asyncio.Transport | None:
        """The connection that the latest request went over."""
        return self._connector.last_transport

    async def close(self) -> None:
        await self._session.close()

    def abort(self) -> None:
        """Every request under way fails with `Unreachable`."""
        for protocol in list(self._connector.protocols):
            if protocol.transport:
                protocol.transport.abort()

    @asynccontextmanager
    async def open(
        self,
        path: str,
        body: bytes | AsyncIterator[Buffer] | None = None,
        headers: dict[str, str] | None = None,
        hold: Hold = UNCOUNTED,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """A 200 response. Leaving before its end closes the connection, which stops the engine's work.

        It is read in large steps while `hold` has room for it.
        """
        method, ahead = "GET" if body is None else "POST", self._connector.ahead
        ahead.num_calls += 1
        try:
            async with self._session.request(
                method, self._base + path, data=body, headers=headers, allow_redirects=False
            ) as response:
                if response.status != 200:
                    raise read_refusal(response.status, await response.read())
                if response.connection and (transport := response.connection.transport):
                    cast(_Reader, transport.get_protocol()).hold = hold
                yield response
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError) as error:
            raise Unreachable(f"{type(error).__name__}: {error}"[:300]) from error
        finally:
            ahead.num_calls -= 1

    async def fetch(self, path: str, body: bytes | None = None, headers: dict[str, str] | None = None) -> bytes:
        async with self.open(path, body, headers) as response:
            return await response.read()
