"""Listen, and drain before closing."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from aiohttp import web
from yarl import URL

from turnbridge.api.admission import ADMISSION
from turnbridge.api.app import make_app
from turnbridge.api.routes import BRIDGE
from turnbridge.bridge.service import Bridge
from turnbridge.errors import StartupError
from turnbridge.logs import fields

log = logging.getLogger(__name__)

_BACKLOG = 4096
_LAST_WRITES = 2  # seconds for cancelled turns to tell their callers


class Server:
    def __init__(self, app: web.Application, url: str) -> None:
        self.url = url
        self._app = app

    async def drain(self) -> None:
        """Refuses new work, and waits for what was admitted, keyed turns that have lost their callers included."""
        bridge = self._app[BRIDGE]
        bridge.is_draining = True
        log.info("draining", extra=fields(requests=self._app[ADMISSION].all.num_requests))
        with suppress(TimeoutError):
            async with asyncio.timeout(bridge.settings.drain_timeout):
                await self._app[ADMISSION].is_idle.wait()
                if running := bridge.rollouts.running():
                    await asyncio.wait(running)


@asynccontextmanager
async def listening(bridge: Bridge) -> AsyncIterator[Server]:
    settings, app = bridge.settings, make_app(bridge)
    runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=_LAST_WRITES)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, settings.host, settings.port, backlog=_BACKLOG).start()
        except OSError as error:
            raise StartupError(f"cannot listen on {settings.host}:{settings.port}: {error.strerror}") from error
        server = Server(app, str(URL.build(scheme="http", host=settings.host, port=runner.addresses[0][1])))
        log.info("listening", extra=fields(url=server.url, replica=settings.replica))
        yield server
    finally:
        bridge.is_draining = True
        bridge.cancel_turns()
        await runner.cleanup()
