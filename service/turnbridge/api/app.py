"""The aiohttp application: every route behind the same checks."""

import logging

from aiohttp import web

from turnbridge.api import audit, dialects, health, inspector, openapi, rollouts, samples, turns
from turnbridge.api.admission import ADMISSION, TICKET, Admission
from turnbridge.api.auth import authorize
from turnbridge.api.errors import ROUTE, error_response
from turnbridge.api.routes import BRIDGE, Handler, Route, native_error
from turnbridge.bridge.service import Bridge
from turnbridge.errors import BridgeError, Draining, MethodNotAllowed, RouteNotFound

log = logging.getLogger(__name__)

ROUTES: tuple[Route, ...] = (
    *turns.ROUTES,
    *dialects.ROUTES,
    *rollouts.ROUTES,
    *samples.ROUTES,
    *audit.ROUTES,
    *health.ROUTES,
    *inspector.ROUTES,
    openapi.route(lambda: ROUTES),
)


def make_app(bridge: Bridge) -> web.Application:
    app = web.Application(middlewares=[_unrouted])
    app[BRIDGE] = bridge
    app[ADMISSION] = admission = Admission(bridge.settings)
    bridge.metrics.requests.set_function(lambda: admission.all.num_requests)
    bridge.metrics.request_bytes.set_function(lambda: admission.all.num_bytes)
    app.add_routes(web.route(route.method, route.path, _guarded(route)) for route in ROUTES)
    return app


def _guarded(route: Route) -> Handler:
    async def handle(request: web.Request) -> web.StreamResponse:
        request[ROUTE] = route
        try:
            is_sandboxed = authorize(request, route)
            if route.access in ("probe", "public"):
                return await route.handler(request)
            if request.app[BRIDGE].is_draining:
                raise Draining("The service is shutting down.")
            with request.app[ADMISSION].admit(request.match_info["id"] if is_sandboxed else None) as request[TICKET]:
                return await route.handler(request)
        except BridgeError as error:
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
