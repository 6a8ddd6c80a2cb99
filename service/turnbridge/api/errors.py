"""Errors as replies, log lines and counts."""

import logging

from aiohttp import web

from turnbridge.api.routes import BRIDGE, ErrorForm, Route, json_response
from turnbridge.errors import BridgeError, Unauthorized
from turnbridge.logs import fields
from turnbridge.wire.arrays import to_json

log = logging.getLogger(__name__)

ROUTE = web.RequestKey("route", Route)
TURN_ID = web.RequestKey("turn_id", str)


def report(request: web.Request, error: BridgeError) -> None:
    metrics, route = request.app[BRIDGE].metrics, request.get(ROUTE)
    metrics.errors.labels(error.code).inc()
    if route and route.is_turn:
        metrics.turns.labels(error.code).inc()
    line = fields(
        route=route and f"{route.method} {route.path}",
        rollout=ascii(request.match_info.get("id", ""))[1:-1][:100] or None,
        turn=request.get(TURN_ID),
        code=error.code,
        # A caller's own error can quote what it sent, which stays out of the log.
        cause=error.message if error.status >= 429 else None,
    )
    log.log(logging.WARNING if error.status >= 500 else logging.INFO, "request failed", extra=line)


def error_response(request: web.Request, error: BridgeError, form: ErrorForm) -> web.Response:
    report(request, error)
    response = json_response(to_json(form(error)), error.status)
    # Lets a proxy tell a real 404 from that of a replica which has been given a dead one's address.
    response.headers["X-Turnbridge-Replica"] = request.app[BRIDGE].settings.replica
    response.headers["x-should-retry"] = "true" if error.retryable else "false"
    if error.status in (429, 503, 507):
        response.headers["Retry-After"] = "5" if error.status == 507 else "1"
    if isinstance(error, Unauthorized):
        response.headers["WWW-Authenticate"] = "Bearer"
    return response
