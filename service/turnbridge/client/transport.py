"""HTTP to the service: connections, retries, and error replies as exceptions."""

import asyncio
import json
import logging
import math
import random
import socket
import time
import warnings
from collections.abc import AsyncGenerator, AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeVar

import aiohttp
import msgspec
from yarl import URL

from turnbridge import errors
from turnbridge.errors import BridgeError, EngineError, EngineGlitch, InvalidRequest, RolloutNotFound
from turnbridge.wire.arrays import unpack
from turnbridge.wire.events import read_events
from turnbridge.wire.rollouts import ErrorBody

log = logging.getLogger("turnbridge.client")

T = TypeVar("T")

MSGPACK = {"Accept": "application/msgpack"}

_FIRST_CONTACT = 3.0  # seconds for a service that has never answered: its URL is likely wrong
_MAX_GLITCHES = 2  # each may have cost the engine a whole reply
_MAX_DELAY = 8.0
_GIVE_UP_SECONDS = 2.0  # the most that cancelling a turn takes
_READ_BUFFER = 2**22
_BY_CODE = {
    kind.code: kind
    for kind in vars(errors).values()
    if isinstance(kind, type) and issubclass(kind, BridgeError) and "code" in vars(kind)
}

# aiohttp advises a thread for a large body. Writing it from the loop is one copy, and the thread would cost more.
warnings.filterwarnings("ignore", "Sending a large body directly", ResourceWarning)


class ConnectionFailed(BridgeError):
    """The service could not be reached, directly or through a proxy, or its reply broke off."""

    code, status, retryable = "connection_failed", 503, True


class UnexpectedReply(BridgeError):
    """The reply is not one of turnbridge's, or not of this version."""

    code, status = "unexpected_reply", 502


class Request(msgspec.Struct, frozen=True):
    method: str
    path: Sequence[str]
    body: bytes | None = None
    query: Sequence[tuple[str, str]] = ()
    headers: Mapping[str, str] = {}


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):  # NumPy and PyTorch, scalars too
        return value.tolist()
    if hasattr(value, "model_dump"):  # the SDKs' messages
        return value.model_dump(exclude_none=True)
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"a {type(value).__name__} has no JSON form")


def to_json(value: Any) -> bytes:
    try:
        try:
            return msgspec.json.encode(value, enc_hook=_plain)
        except UnicodeError:  # half a surrogate pair, which `json` can escape and the service reads as U+FFFD
            return json.dumps(value, default=lambda other: msgspec.to_builtins(other, enc_hook=_plain)).encode()
    except (TypeError, UnicodeError) as error:
        raise InvalidRequest(f"The request cannot be sent: {error}") from error


def to_query(values: Mapping[str, Any]) -> list[tuple[str, str]]:
    return [(key, value if isinstance(value, str) else to_json(value).decode()) for key, value in values.items()]


def decode(data: bytes, shape: type[T], *, is_msgpack: bool = False) -> T:
    try:
        if is_msgpack:  # its integer keys are text, as JSON's are
            return msgspec.msgpack.decode(data, type=shape, dec_hook=unpack, strict=False)
        return msgspec.json.decode(data, type=shape, dec_hook=unpack)
    except msgspec.DecodeError as error:
        raise UnexpectedReply(f"The reply is not a {shape.__name__}: {error}") from error


def read_error(status: int, body: bytes, *, should_retry: bool = False) -> BridgeError:
    try:
        detail = decode(body, ErrorBody).error
    except UnexpectedReply:
        kind = ConnectionFailed if status in (408, 429, 502, 503, 504) else UnexpectedReply
        return kind(f"The server answered {status}: {body[:200].decode(errors='replace').strip()!r}")
    if detail.code not in _BY_CODE:
        return UnexpectedReply(f"{detail.code}: {detail.message}", detail.param)
    is_glitch = should_retry and detail.code == EngineError.code
    return (EngineGlitch if is_glitch else _BY_CODE[detail.code])(detail.message, detail.param)


def _probing_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    """A reply may take hours, so only TCP's keep-alive can tell that the service's machine is gone."""
    made = socket.socket(*address[:3])
    made.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in (("TCP_KEEPIDLE", 30), ("TCP_KEEPINTVL", 10), ("TCP_KEEPCNT", 6)):
        if hasattr(socket, name):
            made.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return made


async def _holding(session: aiohttp.ClientSession) -> AsyncGenerator[None]:
    """asyncio closes a generator that is dropped or outlives its loop, and so this session."""
    async with session:
        yield


class _Retries:
    def __init__(self) -> None:
        self.count = 0
        self._since = 0.0
        self._num_glitches = 0

    async def wait_or_raise(self, error: BridgeError, seconds: float) -> None:
        """The time counts from the first failure, since the attempt before it may have been long."""
        self._since = self._since or time.monotonic()
        self._num_glitches += isinstance(error, EngineGlitch)
        left = self._since + seconds - time.monotonic()
        if not error.retryable or left <= 0 or self._num_glitches > _MAX_GLITCHES:
            raise error
        self.count += 1
        log.log(logging.WARNING if self.count == 5 else logging.DEBUG, "retrying for %.0f s more: %s", left, error)
        # What the service sheds comes with a Retry-After of 1 s or more. A broken connection may be whole at once.
        least = 0.05 if isinstance(error, ConnectionFailed | EngineGlitch) else 1.0
        await asyncio.sleep(min(min(least * 2 ** min(self.count - 1, 8), _MAX_DELAY) * random.uniform(1, 1.5), left))


class Transport:
    """Any event loop may use it: each gets its own connections."""

    def __init__(self, url: str, api_key: str | None, retry_for: float) -> None:
        self.url = URL(url if "://" in url else f"http://{url}")
        if self.url.scheme not in ("http", "https") or not self.url.host:
            raise ValueError(f"{url!r} is not the URL of a service, such as http://127.0.0.1:8400")
        self._api_key = api_key and api_key.strip()  # as read from a file
        self._retry_for = retry_for
        self._has_answered = False
        self._sessions: dict[asyncio.AbstractEventLoop, tuple[aiohttp.ClientSession, AsyncGenerator[None]]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_sessions": {}}

    async def close(self) -> None:
        if held := self._sessions.pop(asyncio.get_running_loop(), None):
            await held[1].aclose()

    async def _session(self) -> aiohttp.ClientSession:
        loop = asyncio.get_running_loop()
        if loop not in self._sessions:
            for ended in filter(lambda other: other.is_closed(), list(self._sessions)):
                self._sessions.pop(ended, None)
            key = {"Authorization": f"Bearer {self._api_key}"} if self._api_key else {}
            session = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0, socket_factory=_probing_socket),
                headers={"Content-Type": "application/json"} | key,
                cookie_jar=aiohttp.DummyCookieJar(),
                timeout=aiohttp.ClientTimeout(total=None, sock_connect=30),
                read_bufsize=_READ_BUFFER,
            )
            self._sessions[loop] = session, _holding(session)
            await anext(self._sessions[loop][1])
        return self._sessions[loop][0]

    @asynccontextmanager
    async def open(self, request: Request) -> AsyncIterator[aiohttp.ClientResponse]:
        """One attempt."""
        if any(step in ("", ".", "..") or "/" in step for step in request.path):
            raise RolloutNotFound(f"There is no rollout {request.path[1]!r}.")
        url, session = self.url.joinpath(*request.path).with_query(request.query), await self._session()
        try:
            async with session.request(
                request.method, url, data=request.body, headers=request.headers, allow_redirects=False
            ) as response:
                self._has_answered = True
                if response.status >= 300:
                    should_retry = response.headers.get("x-should-retry") == "true"
                    raise read_error(response.status, await response.read(), should_retry=should_retry)
                yield response
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError) as error:
            raise ConnectionFailed(
                f"No reply from {self.url.origin()}: {str(error) or type(error).__name__}"
            ) from error

    @property
    def _retry_seconds(self) -> float:
        return self._retry_for if self._has_answered else min(self._retry_for, _FIRST_CONTACT)

    async def _give_up(self, request: Request) -> None:
        """A keyed turn outlives its connection, for its retry. This tells the service that none will come."""
        if "Idempotency-Key" not in request.headers:
            return
        notice = Request("POST", (*request.path[:2], "give-up"), headers=request.headers)
        deadline = asyncio.get_running_loop().time() + _GIVE_UP_SECONDS
        for _ in range(3):  # a program that is ending may cancel this too, or close the session under it
            with suppress(Exception, asyncio.CancelledError):
                async with asyncio.timeout_at(deadline), self.open(notice):
                    return

    async def fetch(self, request: Request, retry_for: float | None = None) -> bytes:
        """`retry_for` can shorten the time for retries."""
        retries, most = _Retries(), math.inf if retry_for is None else retry_for
        try:
            while True:
                try:
                    async with self.open(request) as response:
                        return await response.read()
                except BridgeError as error:
                    if retries.count and request.method == "DELETE" and isinstance(error, RolloutNotFound):
                        return b""  # an attempt whose reply was lost deleted it
                    await retries.wait_or_raise(error, min(self._retry_seconds, most))
        except asyncio.CancelledError:
            await self._give_up(request)
            raise

    async def events(self, request: Request) -> AsyncGenerator[tuple[bytes, bytes]]:
        """Server-sent events as (name, data). Once one is out there is no retry, which might sample another reply."""
        retries, has_begun = _Retries(), False
        try:
            while True:
                try:
                    async with self.open(request) as response:
                        async for name, data in read_events(response.content.iter_any()):
                            if name == b"error":
                                raise read_error(response.status, data)
                            has_begun = True
                            if name == b"turn":
                                await response.read()  # leaving before the end could mark the turn as undelivered
                                break
                            yield name, data
                        else:
                            raise ConnectionFailed("The stream ended before its turn.")
                    break
                except BridgeError as error:
                    if has_begun:
                        raise
                    await retries.wait_or_raise(error, self._retry_seconds)
        except (asyncio.CancelledError, GeneratorExit):
            await self._give_up(request)
            raise
        yield name, data
