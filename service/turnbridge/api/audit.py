"""The audit route. It lives in the service because a child engine's socket is private."""

from aiohttp import web

from turnbridge.api.query import read_query
from turnbridge.api.routes import BRIDGE, Doc, Route, json_response
from turnbridge.bridge.audit import audit
from turnbridge.errors import ContextLengthExceeded, EngineError, EngineUnavailable, TurnNotFound
from turnbridge.wire.arrays import to_json
from turnbridge.wire.audit import Audit, AuditQuery


async def post_audit(request: web.Request) -> web.Response:
    bridge, query = request.app[BRIDGE], read_query(request, AuditQuery)
    with bridge.rollouts.use(request.match_info["id"]) as rollout:
        return json_response(to_json(await audit(bridge, rollout, query.leaf)))


_DOC = Doc(
    "Send a rollout's samples through the engine again, and compare",
    Audit,
    query=AuditQuery,
    errors=(ContextLengthExceeded, TurnNotFound, EngineError, EngineUnavailable),
)
ROUTES = (Route("POST", "/rollouts/{id}/audit", post_audit, doc=_DOC),)
