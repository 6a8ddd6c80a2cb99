"""The aiohttp application: every route behind the same checks. It listens, and drains before it closes."""

import asyncio
import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress

from aiohttp import web
from yarl import URL

from turnbridge.api import export, harness, lifecycle, openapi, probes, turns, weights
from turnbridge.api.access import ADMISSION, TICKET, Admission, authorize
from turnbridge.api.http import RECEIVED, ROUTE, SERVICE, Handler, Route, error_response, native_error, retry_count
from turnbridge.audit import replay as audit
from turnbridge.errors import BridgeError, Draining, MethodNotAllowed, RouteNotFound, StartupError
from turnbridge.inspector import routes as inspector
from turnbridge.logs import fields
from turnbridge.service import Service

log = logging.getLogger(__name__)

_BACKLOG = 4096
_LAST_WRITES = 2  # seconds for cancelled turns to tell their callers

ROUTES: Sequence[Route] = (
    *turns.ROUTES,
    *harness.ROUTES,
    *lifecycle.ROUTES,
    *export.ROUTES,
    *weights.ROUTES,
    *probes.ROUTES,
    *audit.ROUTES,
    *inspector.ROUTES,
    openapi.route(lambda: ROUTES),
)


def _guarded(route: Route) -> Handler:
    async def handle(request: web.Request) -> web.StreamResponse:
        service, request[ROUTE] = request.app[SERVICE], route
        try:
            is_sandboxed = authorize(request, route.access, service)
            if route.access in ("probe", "public"):
                return await route.handler(request)
            if service.is_draining:
                raise Draining("The service is shutting down.")
            with request.app[ADMISSION].admit(request.match_info["id"] if is_sandboxed else None) as request[TICKET]:
                return await route.handler(request)
        except BridgeError as error:
            if route.is_turn and route.access == "rollout" and error.retryable and RECEIVED not in request:
                service.turns.failed_attempts.add(request.match_info["id"], None, retry_count(request))
            return error_response(request, error, route.error_form)
        except Exception:
            log.exception("request crashed")
            if request.writer.output_size and request.transport:
                request.transport.abort()
            failure = BridgeError("The request failed inside turnbridge. The log has the cause.")
            return error_response(request, failure, route.error_form)

    return handle


@web.middleware
async def _unrouted(request: web.Request, handler: Handler) -> web.StreamResponse:
    refusal = request.match_info.http_exception
    if refusal is None:
        return await handler(request)
    if isinstance(refusal, web.HTTPMethodNotAllowed):
        response = error_response(request, MethodNotAllowed(f"Use {refusal.headers['Allow']} here."), native_error)
        response.headers["Allow"] = refusal.headers["Allow"]
        return response
    return error_response(request, RouteNotFound(f"There is no route {request.path[:200]!a}."), native_error)


def _make_app(service: Service) -> web.Application:
    app = web.Application(middlewares=[_unrouted])
    app[SERVICE] = service
    app[ADMISSION] = admission = Admission(service.settings)
    service.metrics.requests.set_function(lambda: admission.all.num_requests)
    service.metrics.request_bytes.set_function(lambda: admission.all.num_bytes)
    app.add_routes(web.route(route.method, route.path, _guarded(route)) for route in ROUTES)
    return app


class Server:
    def __init__(self, app: web.Application, url: str) -> None:
        self.url = url
        self._app = app

    async def drain(self) -> None:
        """Refuses new work, and waits for what was admitted, keyed turns that have lost their callers included."""
        service = self._app[SERVICE]
        service.is_draining = True
        log.info("draining", extra=fields(requests=self._app[ADMISSION].all.num_requests))
        with suppress(TimeoutError):
            async with asyncio.timeout(service.settings.drain_timeout):
                await self._app[ADMISSION].is_idle.wait()
                if running := service.turns.tasks():
                    await asyncio.wait(running)


@asynccontextmanager
async def listening(service: Service) -> AsyncIterator[Server]:
    settings, app = service.settings, _make_app(service)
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
        service.stop_turns()
        await runner.cleanup()
