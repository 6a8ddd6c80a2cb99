"""How a caller says that it will not retry a keyed turn. It skips admission, since it is what makes room."""

from aiohttp import web

from turnbridge.api.http import SERVICE, Doc, Route, idempotency_key
from turnbridge.errors import InvalidRequest


async def give_up(request: web.Request) -> web.Response:
    service = request.app[SERVICE]
    with service.store.open(request.match_info["id"]) as rollout:
        if (key := idempotency_key(request)) is None:
            raise InvalidRequest("Send the turn's Idempotency-Key.", "Idempotency-Key")
        service.turns.give_up(rollout.id, key)
    return web.Response(status=204)


_DOC = Doc(
    "Stop the turn with this request's Idempotency-Key, once no caller waits for it",
    status=204,
    errors=(InvalidRequest,),
)
ROUTES = (Route("POST", "/rollouts/{id}/give-up", give_up, doc=_DOC),)
