"""The callers' sockets: no more than the descriptors allow, and none that is held by a reader who has stopped."""

import asyncio
import logging
import resource
import socket
import sys
import time
from collections.abc import Awaitable, Callable
from itertools import islice
from typing import cast

from aiohttp import web

from turnbridge.errors import StartupError
from turnbridge.logs import fields
from turnbridge.service import Service

log = logging.getLogger(__name__)

_BACKLOG = 4096
_ACCEPTS_PER_PASS = 64
_OWN_DESCRIPTORS = 96  # the index, stored files, health checks and the libraries
_TURN_SHARE = 0.45  # a turn has two sockets, which leaves a tenth for callers that are being refused
_READ_BUFFER = 2**16  # what waits here is not yet counted toward max_bytes_in_flight
_IDLE_GRACE = 2.0  # seconds that a connection gets to send a request before it can lose its place
_IDLE_CHECKS = 4  # a request takes up to three passes of the loop to reach its handler, however slow they are
_FIRST_BYTE_SECONDS = 60
_RETRY_SECONDS = 0.02
_CHECK_SECONDS = 0.5
_DRAINING_SEND_TIMEOUT = 3.0


def capacity(max_requests: int) -> tuple[int, int]:
    """The most requests and the most connections that the process's limit on open files has room for."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = _OWN_DESCRIPTORS + int(max_requests / _TURN_SHARE) + 1
    sockets = (2**31 if limit == resource.RLIM_INFINITY else limit) - _OWN_DESCRIPTORS
    requests = min(int(sockets * _TURN_SHARE), max_requests)
    if requests < 1:
        raise StartupError(f"the limit on open files is {limit}. Raise it to {needed} (ulimit -n).")
    if requests < max_requests:
        log.warning("too few descriptors", extra=fields(limit=limit, needed=needed, max_requests=requests))
    return requests, min(sockets - requests, max(4 * requests, 1024))


class Connection(web.RequestHandler):
    """aiohttp's protocol, which also says when it is idle, and hangs up on a caller that does not read."""

    def __init__(self, owner: "Connections", server: web.Server, accepted: socket.socket) -> None:
        # Bodies are decompressed only once they are admitted and counted. aiohttp would do it even to discard them.
        loop = asyncio.get_running_loop()
        no_log = cast(logging.Logger, None)  # as aiohttp documents, though its types leave it out
        super().__init__(server, loop=loop, access_log=no_log, auto_decompress=False, read_bufsize=_READ_BUFFER)
        self.owner = owner
        self.times_overdue = 0
        self._accepted = accepted
        self._send_check: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self.wire = cast(asyncio.Transport, transport)
        """aiohttp forgets its transport on closing it, which does not end it while there are bytes to send."""
        self.owner.idle[self] = time.monotonic()

    def connection_lost(self, exc: BaseException | None) -> None:
        super().connection_lost(exc)
        self._stop_send_check()
        self.owner.idle.pop(self, None)
        self.owner.open.discard(self._accepted)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._check_sending(self.wire.get_write_buffer_size(), time.monotonic())

    def resume_writing(self) -> None:
        super().resume_writing()
        self._stop_send_check()

    def _stop_send_check(self) -> None:
        if self._send_check:
            self._send_check.cancel()

    def _check_sending(self, num_unsent: int, since: float) -> None:
        service, now, left = self.owner.service, time.monotonic(), self.wire.get_write_buffer_size()
        timeout = service.settings.send_timeout
        if left < num_unsent:
            since = now
            if self.owner.idle.pop(self, None):  # its handler has ended, and the reply is still going out
                self.owner.idle[self] = now
        elif now - since >= (min(timeout, _DRAINING_SEND_TIMEOUT) if service.is_draining else timeout):
            log.warning("reader stalled", extra=fields(seconds=round(now - since, 1)))
            self.wire.abort()
            return
        self._send_check = asyncio.get_running_loop().call_later(_CHECK_SECONDS, self._check_sending, left, since)


class Connections:
    """Accepts up to `limit` connections. Further callers wait in the kernel's queue, while idle ones make way.

    The loop's own server would accept until no descriptor is left for the engine or for a file.
    """

    def __init__(self, service: Service, limit: int) -> None:
        self.service = service
        self.open: set[socket.socket] = set()
        self.idle: dict[Connection, float] = {}
        """Those with no request being handled, and since when. The longest idle is first."""
        self._limit = limit
        self._listeners: list[socket.socket] = []
        self._starting: set[asyncio.Task[None]] = set()
        self._loop = asyncio.get_running_loop()

    async def listen(self, server: web.Server) -> int:
        """Returns the port."""
        host, port, self._server = self.service.settings.host, self.service.settings.port, server
        try:
            async with await self._loop.create_server(asyncio.Protocol, host, port, start_serving=False) as bound:
                self._listeners = [each.dup() for each in bound.sockets]
            for listener in self._listeners:
                listener.setblocking(False)
                if sys.platform == "linux":  # a connection then takes no descriptor until it has sent something
                    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_DEFER_ACCEPT, _FIRST_BYTE_SECONDS)
                listener.listen(_BACKLOG)
                self._watch(listener)
        except OSError as error:
            raise StartupError(f"cannot listen on {host}:{port}: {error.strerror}") from error
        return int(self._listeners[0].getsockname()[1])

    def stop_listening(self) -> None:
        while self._listeners:
            with self._listeners.pop() as listener:
                self._loop.remove_reader(listener.fileno())

    async def handle(
        self, request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
    ) -> web.StreamResponse:
        """Wraps every request, since only the application knows when a connection is in use."""
        connection = cast(Connection, request.protocol)
        self.idle.pop(connection, None)
        connection.times_overdue = 0
        try:
            response = await handler(request)
            if len(self.open) >= self._limit - _ACCEPTS_PER_PASS and response.status >= 400:
                response.force_close()  # a caller that is refused makes way at once
            return response
        finally:
            if connection.connected:
                self.idle[connection] = time.monotonic()

    def _watch(self, listener: socket.socket) -> None:
        if listener in self._listeners:
            self._loop.add_reader(listener.fileno(), self._accept, listener)

    def _pause(self, listener: socket.socket) -> None:
        self._loop.remove_reader(listener.fileno())
        self._loop.call_later(_RETRY_SECONDS, self._watch, listener)

    def _accept(self, listener: socket.socket) -> None:
        if len(self.open) >= self._limit:
            self._close_idle()
            self._pause(listener)
        for _ in range(min(self._limit - len(self.open), _ACCEPTS_PER_PASS)):
            try:
                accepted, _address = listener.accept()
            except BlockingIOError:
                return
            except OSError:  # the caller has left already, or the machine is out of descriptors
                self._pause(listener)
                return
            self.open.add(accepted)
            self._starting.add(task := self._loop.create_task(self._start(accepted)))
            task.add_done_callback(self._starting.discard)

    async def _start(self, accepted: socket.socket) -> None:
        try:
            await self._loop.connect_accepted_socket(lambda: Connection(self, self._server, accepted), accepted)
        except OSError:
            accepted.close()
            self.open.discard(accepted)

    def _close_idle(self) -> None:
        due = time.monotonic() - _IDLE_GRACE
        for connection, since in list(islice(self.idle.items(), _ACCEPTS_PER_PASS)):
            connection.times_overdue += since <= due
            if since <= due and connection.times_overdue >= _IDLE_CHECKS:
                del self.idle[connection]
                connection.wire.abort()
