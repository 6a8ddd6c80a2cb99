"""The aiohttp application: every route behind the same checks. It listens, and drains before it closes."""

import asyncio
import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress

from aiohttp import web
from yarl import URL

from turnbridge.api import export, give_up, harness, lifecycle, openapi, probes, turns, weights
from turnbridge.api.access import ADMISSION, TICKET, Admission, authorize
from turnbridge.api.connections import Connections, capacity
from turnbridge.api.http import RECEIVED, ROUTE, SERVICE, Handler, Route, error_response, native_error, retry_count
from turnbridge.audit import replay as audit
from turnbridge.budget import ByteBudget
from turnbridge.concurrency import CALLER, Caller
from turnbridge.errors import BridgeError, Draining, MethodNotAllowed, RouteNotFound
from turnbridge.inspector import routes as inspector
from turnbridge.logs import fields
from turnbridge.service import Service

log = logging.getLogger(__name__)

_LAST_WRITES = 2  # seconds for cancelled turns to tell their callers
_STRANGERS = Caller()
"""Requests that show no valid key share one turn."""

ROUTES: Sequence[Route] = (
    *turns.ROUTES,
    *give_up.ROUTES,
    *harness.ROUTES,
    *lifecycle.ROUTES,
    *export.ROUTES,
    *weights.ROUTES,
    *probes.ROUTES,
    *audit.ROUTES,
    *inspector.ROUTES,
    openapi.route(lambda: ROUTES),
)


_ENDING = (lifecycle.finish, lifecycle.delete, lifecycle.delete_matching)


def _guarded(route: Route) -> Handler:
    # A turn is let in for its replay. It is refused later if it would have to be sampled.
    works_in_drain = route.method == "GET" or route.is_turn or route.handler in _ENDING
    is_rollouts_own, operator = route.is_turn or route.access == "rollout", Caller()

    async def handle(request: web.Request) -> web.StreamResponse:
        service, admission, request[ROUTE] = request.app[SERVICE], request.app[ADMISSION], route
        CALLER.set(_STRANGERS)
        try:
            is_sandboxed = authorize(request, route.access, service)
            if route.access == "public":
                await admission.pacer.wait()
            if route.access in ("probe", "public") or route.handler is give_up.give_up:
                return await route.handler(request)
            CALLER.set(admission.caller(request.match_info["id"]) if is_rollouts_own else operator)
            if service.is_draining and (admission.is_closed or not works_in_drain):
                raise Draining("The service is shutting down.")
            with admission.admit(request.match_info["id"] if is_sandboxed else None) as request[TICKET]:
                return await route.handler(request)
        except BridgeError as error:
            if route.is_turn and route.access == "rollout" and error.retryable and RECEIVED not in request:
                service.turns.failed_attempts.add(request.match_info["id"], None, retry_count(request))
            response = error_response(request, error, route.error_form)
        except Exception:
            log.exception("request crashed")
            if request.writer.output_size and request.transport:
                request.transport.abort()
            failure = BridgeError("The request failed inside turnbridge. The log has the cause.")
            return error_response(request, failure, route.error_form)
        await admission.pacer.wait()  # or a caller that is refused would be back at once, as often as it likes
        return response

    return handle


async def _unrouted(request: web.Request) -> web.StreamResponse:
    refusal = request.match_info.http_exception
    CALLER.set(_STRANGERS)
    await request.app[ADMISSION].pacer.wait()
    if isinstance(refusal, web.HTTPMethodNotAllowed):
        response = error_response(request, MethodNotAllowed(f"Use {refusal.headers['Allow']} here."), native_error)
        response.headers["Allow"] = refusal.headers["Allow"]
        return response
    return error_response(request, RouteNotFound(f"There is no route {request.path[:200]!a}."), native_error)


def _make_app(service: Service, max_requests: int, connections: Connections) -> web.Application:
    @web.middleware
    async def serve(request: web.Request, handler: Handler) -> web.StreamResponse:
        return await connections.handle(request, handler if request.match_info.http_exception is None else _unrouted)

    app = web.Application(middlewares=[serve])
    app[SERVICE] = service
    app[export.EXPORT_BUDGET] = ByteBudget(export.MAX_HELD)
    app[ADMISSION] = admission = Admission(service.settings, max_requests)
    service.metrics.requests.set_function(lambda: admission.num_awaited)
    service.metrics.request_bytes.set_function(lambda: admission.all.num_bytes)
    app.add_routes(web.route(route.method, route.path, _guarded(route)) for route in ROUTES)
    return app


class Server:
    def __init__(self, app: web.Application, url: str) -> None:
        self.url = url
        self._app = app

    async def drain(self) -> None:
        """Refuses new work, and waits for what was admitted, keyed turns that have lost their callers included.

        Reading, finishing and replaying go on meanwhile. Then those end too, so that a busy reader cannot prolong it.
        """
        service, admission = self._app[SERVICE], self._app[ADMISSION]
        service.is_draining = True
        log.info("draining", extra=fields(requests=admission.all.num_requests))
        with suppress(TimeoutError):
            async with asyncio.timeout(service.settings.drain_timeout):
                await admission.wait_for_admitted()
                admission.is_closed = True
                await admission.wait_for_admitted()
                if running := service.turns.tasks():
                    await asyncio.wait(running)


@asynccontextmanager
async def listening(service: Service) -> AsyncIterator[Server]:
    settings = service.settings
    max_requests, max_connections = capacity(settings.max_requests)
    connections = Connections(service, max_connections)
    app = _make_app(service, max_requests, connections)
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=_LAST_WRITES)
    await runner.setup()
    assert runner.server
    try:
        port = await connections.listen(runner.server)
        server = Server(app, str(URL.build(scheme="http", host=settings.host, port=port)))
        log.info("listening", extra=fields(url=server.url, replica=settings.replica))
        yield server
    finally:
        connections.stop_listening()
        service.stop_turns()
        await runner.cleanup()
