"""The policy routes: which weights the engines should have."""

import asyncio

from aiohttp import web

from turnbridge.api.http import SERVICE, Doc, Route, json_response, read_json
from turnbridge.engine.update import update_policy
from turnbridge.errors import EngineError, EngineUnavailable, StorageFull
from turnbridge.wire.arrays import to_json
from turnbridge.wire.policy import PolicyStatus, PolicyUpdate


async def get_policy(request: web.Request) -> web.Response:
    engines = request.app[SERVICE].engines
    state = engines.policy.state
    return json_response(to_json(PolicyStatus(state.version, state.adapter, engines.status())))


async def put_policy(request: web.Request) -> web.Response:
    service, update = request.app[SERVICE], await read_json(request, PolicyUpdate)
    # If the caller leaves, the update still runs to its end.
    await asyncio.shield(service.engines.start(update_policy(service.engines, update, service.settings.update_timeout)))
    return await get_policy(request)


async def delete_policy(request: web.Request) -> web.Response:
    engines = request.app[SERVICE].engines
    async with engines.update_lock:
        engines.policy.forget()
        for engine in engines.engines:
            engine.num_updates += 1  # or an answer that is on its way could bring the forgotten version back
            engine.judge()
    return web.Response(status=204)


_PUT = Doc(
    "Move every engine to a weight version",
    PolicyStatus,
    body=PolicyUpdate,
    errors=(EngineError, EngineUnavailable, StorageFull),
)
ROUTES = (
    Route("GET", "/policy", get_policy, doc=Doc("Read the expected version, and each engine's state", PolicyStatus)),
    Route("PUT", "/policy", put_policy, doc=_PUT),
    Route(
        "DELETE", "/policy", delete_policy, doc=Doc("Forget the expected version", status=204, errors=(StorageFull,))
    ),
)
