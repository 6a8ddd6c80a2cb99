"""The routes under a rollout's base URL."""

from datetime import UTC, datetime
from functools import partial
from typing import Any

from aiohttp import web

from turnbridge.api.answer import answer
from turnbridge.api.dialects.chat import Chat
from turnbridge.api.dialects.dialect import Dialect
from turnbridge.api.dialects.errors import anthropic_error, openai_error, responses_error
from turnbridge.api.dialects.messages import Messages
from turnbridge.api.dialects.reading import read_request
from turnbridge.api.dialects.responses import Responses
from turnbridge.api.routes import BRIDGE, Doc, ErrorForm, Route, json_response
from turnbridge.bridge.patience import Patience
from turnbridge.errors import ContextLengthExceeded, EngineUnavailable, InvalidMedia, InvalidRequest, UnsupportedContent
from turnbridge.wire.arrays import to_json

Json = dict[str, Any]

_BASE = "/rollouts/{id}/v1"
_OPENAI = "https://platform.openai.com/docs/api-reference"
_ANTHROPIC = "https://docs.anthropic.com/en/api"


async def take_turn(kind: type[Dialect], request: web.Request) -> web.StreamResponse:
    with request.app[BRIDGE].rollouts.use(request.match_info["id"]) as rollout:
        reading = await read_request(request, rollout, kind)
        if kind.prefills and (last := reading.asks[0].messages[-1]).role == "assistant":
            raise InvalidRequest("Prefilling a reply is not supported: end with a user message.", last.origin)
        return await answer(request, rollout, reading.asks, reading.presenter)


async def count_tokens(kind: type[Dialect], extra: Json, request: web.Request) -> web.Response:
    bridge = request.app[BRIDGE]
    with bridge.rollouts.use(request.match_info["id"]) as rollout:
        reading = await read_request(request, rollout, kind)
        num_tokens = await bridge.pipeline.count_prompt(rollout, reading.asks[0])
    return json_response(to_json(extra | {"input_tokens": num_tokens}))


async def list_models(request: web.Request) -> web.Response:
    model = await _model(request)
    page = {"object": "list", "data": [model], "has_more": False, "first_id": model["id"], "last_id": model["id"]}
    return json_response(to_json(page))


async def get_model(request: web.Request) -> web.Response:
    """Any name will do, as it does in a turn."""
    return json_response(to_json(await _model(request) | {"id": request.match_info["name"]}))


async def _model(request: web.Request) -> Json:
    """With both vendors' fields, since they share the path."""
    bridge = request.app[BRIDGE]
    with bridge.rollouts.use(request.match_info["id"]) as rollout:
        options, created = rollout.options, int(bridge.store.index.summary(rollout.row).created_at)
    facts = await Patience(bridge.engine, bridge.settings, bridge.metrics).facts()
    name = options.adapter or facts.model
    context = min(facts.context_length, options.max_context_tokens or facts.context_length)
    return {
        **{"id": name, "object": "model", "created": created, "owned_by": "turnbridge", "max_model_len": context},
        **{"type": "model", "display_name": name, "created_at": datetime.fromtimestamp(created, UTC)},
        **{"lifecycle": "active", "max_input_tokens": context},
    }


def _turn(path: str, kind: type[Dialect], form: ErrorForm, name: str, reference: str) -> Route:
    doc = Doc(f"Take a turn in {name}", Json, body=Json, events={"message": Any}, reference=reference)
    return Route("POST", _BASE + path, partial(take_turn, kind), "rollout", form, is_turn=True, doc=doc)


def _count(path: str, kind: type[Dialect], form: ErrorForm, extra: Json, reference: str) -> Route:
    errors = (InvalidMedia, UnsupportedContent, ContextLengthExceeded, EngineUnavailable)
    doc = Doc("Count a prompt's tokens, and store nothing", Json, body=Json, errors=errors, reference=reference)
    return Route("POST", _BASE + path, partial(count_tokens, kind, extra), "rollout", form, doc=doc)


ROUTES = (
    _turn("/chat/completions", Chat, openai_error, "OpenAI's Chat Completions", f"{_OPENAI}/chat"),
    _turn("/responses", Responses, responses_error, "OpenAI's Responses", f"{_OPENAI}/responses"),
    _turn("/messages", Messages, anthropic_error, "Anthropic's Messages", f"{_ANTHROPIC}/messages"),
    _count("/messages/count_tokens", Messages, anthropic_error, {}, f"{_ANTHROPIC}/messages-count-tokens"),
    _count(
        "/responses/input_tokens",
        Responses,
        responses_error,
        {"object": "response.input_tokens"},
        f"{_OPENAI}/responses",
    ),
    *(
        Route(
            "GET", _BASE + path, handler, "rollout", openai_error, doc=Doc(summary, Json, errors=(EngineUnavailable,))
        )
        for path, handler, summary in (
            ("/models", list_models, "List the one model"),
            ("/models/{name:.+}", get_model, "Describe the model, under any name"),
        )
    ),
)
