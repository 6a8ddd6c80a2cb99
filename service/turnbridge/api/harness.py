"""The routes under a rollout's base URL and under the fixed `/v1`, for harnesses that resend their whole history."""

from datetime import UTC, datetime
from functools import partial
from typing import Any

from aiohttp import web
from msgspec import structs

from turnbridge.api.access import TICKET
from turnbridge.api.http import (
    SERVICE,
    Doc,
    ErrorForm,
    Route,
    idempotency_key,
    json_response,
    read_body,
    retry_count,
    trace_headers,
)
from turnbridge.api.turns import answer
from turnbridge.dialects.anthropic_messages import Messages, anthropic_error
from turnbridge.dialects.base import Dialect
from turnbridge.dialects.openai_chat import Chat
from turnbridge.dialects.openai_common import openai_error
from turnbridge.dialects.openai_responses import Responses
from turnbridge.dialects.openai_responses_reply import responses_error
from turnbridge.engine.client import Session
from turnbridge.errors import ContextLengthExceeded, EngineUnavailable, InvalidMedia, InvalidRequest, UnsupportedContent
from turnbridge.history.reader import HarnessRequest, read_request
from turnbridge.store import Rollout
from turnbridge.turn.run import TurnRun
from turnbridge.wire.arrays import to_json

Json = dict[str, Any]

_LABEL = "X-Turn-Label"
_OPENAI = "https://platform.openai.com/docs/api-reference"
_ANTHROPIC = "https://docs.anthropic.com/en/api"


async def _read(kind: type[Dialect], request: web.Request, rollout: Rollout) -> HarnessRequest:
    service = request.app[SERVICE]
    return await read_request(await read_body(request), kind, rollout, service.renderer, service.settings)


def _labelled(sent: HarnessRequest, request: web.Request) -> HarnessRequest:
    """The header's label takes the place of the request's `model`."""
    if not (label := request.headers.get(_LABEL)):
        return sent
    if len(label) > 256 or not label.isprintable():
        raise InvalidRequest(f"{_LABEL} must be at most 256 printable characters, in UTF-8.", _LABEL)
    return structs.replace(sent, turn=structs.replace(sent.turn, label=label), identity=[*sent.identity, label])


async def take_turn(kind: type[Dialect], request: web.Request) -> web.StreamResponse:
    with request.app[SERVICE].store.open(request.match_info["id"]) as rollout:
        sent = _labelled(await _read(kind, request, rollout), request)
        request[TICKET].count_turns(sent.n)
        siblings = sent.turns(idempotency_key(request), retry_count(request), trace_headers(request))
        return await answer(request, rollout, siblings, sent.writer)


async def count_tokens(kind: type[Dialect], extra: Json, request: web.Request) -> web.Response:
    service = request.app[SERVICE]
    with service.store.open(request.match_info["id"]) as rollout:
        sent = await _read(kind, request, rollout)
        num_tokens = await TurnRun(service.context, rollout, sent.turn, "").count_prompt()
    return json_response(to_json(extra | {"input_tokens": num_tokens}))


async def name_rollout(request: web.Request) -> web.Response:
    """The proxy asks this of each replica, to find the one that knows a key with no id in it."""
    with request.app[SERVICE].store.open(request.match_info["id"]) as rollout:
        return json_response(to_json({"id": rollout.id}))


async def list_models(request: web.Request) -> web.Response:
    model = await _model(request)
    page = {"object": "list", "data": [model], "has_more": False, "first_id": model["id"], "last_id": model["id"]}
    return json_response(to_json(page))


async def get_model(request: web.Request) -> web.Response:
    """Any name will do, as it does in a turn."""
    return json_response(to_json(await _model(request) | {"id": request.match_info["name"]}))


async def _model(request: web.Request) -> Json:
    """With both vendors' fields, since they share the path."""
    service = request.app[SERVICE]
    with service.store.open(request.match_info["id"]) as rollout:
        options, created = rollout.options, int(rollout.summary().created_at)
    with service.engine_calls(Session(rollout_id=rollout.id, group=options.group, adapter=options.adapter)) as calls:
        engine = await calls.ready()
    name = calls.session.adapter or engine.model
    context = min(engine.context_length, options.max_context_tokens or engine.context_length)
    return {
        **{"id": name, "object": "model", "created": created, "owned_by": "turnbridge", "max_model_len": context},
        **{"type": "model", "display_name": name, "created_at": datetime.fromtimestamp(created, UTC)},
        **{"lifecycle": "active", "max_input_tokens": context},
    }


def _turn(path: str, kind: type[Dialect], form: ErrorForm, name: str, reference: str) -> Route:
    doc = Doc(f"Take a turn in {name}", Json, body=Json, events={"message": Any}, reference=reference)
    return Route("POST", path, partial(take_turn, kind), "rollout", form, is_turn=True, doc=doc)


def _count(path: str, kind: type[Dialect], form: ErrorForm, extra: Json, reference: str) -> Route:
    errors = (InvalidMedia, UnsupportedContent, ContextLengthExceeded, EngineUnavailable)
    doc = Doc("Count a prompt's tokens, and store nothing", Json, body=Json, errors=errors, reference=reference)
    return Route("POST", path, partial(count_tokens, kind, extra), "rollout", form, doc=doc)


_ROUTES = (
    Route("GET", "/rollout", name_rollout, "rollout", doc=Doc("Say which rollout the key opens", dict[str, str])),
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
        Route("GET", path, handler, "rollout", openai_error, doc=Doc(summary, Json, errors=(EngineUnavailable,)))
        for path, handler, summary in (
            ("/models", list_models, "List the one model"),
            ("/models/{name:.+}", get_model, "Describe the model, under any name"),
        )
    ),
)
ROUTES = tuple(
    structs.replace(route, path=base + route.path) for base in ("/rollouts/{id}/v1", "/v1") for route in _ROUTES
)
