"""The routes under a rollout's base URL."""

from functools import partial

from aiohttp import web

from turnbridge.api.answer import answer
from turnbridge.api.dialects.chat import Chat
from turnbridge.api.dialects.dialect import Dialect
from turnbridge.api.dialects.errors import openai_error
from turnbridge.api.dialects.reading import read_request
from turnbridge.api.routes import BRIDGE, Route

_BASE = "/rollouts/{id}/v1"


async def take_turn(kind: type[Dialect], request: web.Request) -> web.StreamResponse:
    with request.app[BRIDGE].rollouts.use(request.match_info["id"]) as rollout:
        reading = await read_request(request, rollout, kind)
        return await answer(request, rollout, reading.asks, reading.presenter)


ROUTES = (Route("POST", f"{_BASE}/chat/completions", partial(take_turn, Chat), "rollout", openai_error, is_turn=True),)
