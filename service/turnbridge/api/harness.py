"""The routes under a rollout's base URL, for harnesses that resend their whole history."""

from datetime import UTC, datetime
from functools import partial
from typing import Any

from aiohttp import web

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

_BASE = "/rollouts/{id}/v1"
_OPENAI = "https://platform.openai.com/docs/api-reference"
_ANTHROPIC = "https://docs.anthropic.com/en/api"


async def _read(kind: type[Dialect], request: web.Request, rollout: Rollout) -> HarnessRequest:
    service = request.app[SERVICE]
    return await read_request(await read_body(request) or b"{}", kind, rollout, service.renderer, service.settings)


async def take_turn(kind: type[Dialect], request: web.Request) -> web.StreamResponse:
    with request.app[SERVICE].store.open(request.match_info["id"]) as rollout:
        sent = await _read(kind, request, rollout)
        if kind.prefills and (last := sent.turn.messages[-1]).role == "assistant":
            raise InvalidRequest("Prefilling a reply is not supported: end with a user message.", last.origin)
        siblings = sent.turns(idempotency_key(request), retry_count(request), trace_headers(request))
        return await answer(request, rollout, siblings, sent.writer)


async def count_tokens(kind: type[Dialect], extra: Json, request: web.Request) -> web.Response:
    service = request.app[SERVICE]
    with service.store.open(request.match_info["id"]) as rollout:
        sent = await _read(kind, request, rollout)
        num_tokens = await TurnRun(service.context, rollout, sent.turn, "").count_prompt()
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
