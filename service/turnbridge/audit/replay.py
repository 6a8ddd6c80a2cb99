"""The audit route. It sends each stored branch to the engine as one prompt that no cache can answer."""

import asyncio
import secrets

from aiohttp import web
from msgspec import structs

from turnbridge.api.http import SERVICE, Doc, Route, json_response, read_query
from turnbridge.audit.compare import compare
from turnbridge.audit.report import Audit, AuditQuery, SampleAudit
from turnbridge.chat import Attachment
from turnbridge.engine.protocol import (
    GENERATE,
    ONE_TOKEN,
    EngineFailure,
    EngineInfo,
    GenerateRequest,
    read_chunk,
    write_request,
)
from turnbridge.engine.retries import Retries
from turnbridge.errors import ContextLengthExceeded, EngineError, EngineUnavailable, ModelChanged, TurnNotFound
from turnbridge.rollout.flatten import flatten
from turnbridge.rollout.tree import Node
from turnbridge.store import Rollout
from turnbridge.wire.arrays import to_json
from turnbridge.wire.tokens import Tokens


async def post_audit(request: web.Request) -> web.Response:
    """It is a route, and not only a command, because a child engine's socket is private."""
    service, query = request.app[SERVICE], read_query(request, AuditQuery)
    with service.store.open(request.match_info["id"]) as rollout:
        rollout.require_same_model()
        leaves, _ = await rollout.intact_leaves(query.leaf)
        samples = [await _audit_branch(rollout, rollout.tree.path(leaf.id), service.retries()) for leaf in leaves]
    return json_response(to_json(Audit(rollout.id, samples)))


async def _audit_branch(rollout: Rollout, path: list[Node], retries: Retries) -> SampleAudit:
    records = await rollout.records(path, with_routing=True)
    stored = Tokens(**await asyncio.to_thread(flatten, records, [True] * len(records)))
    while True:
        engine = await retries.ready()
        # The engine needs room for one token. A branch's last token is a sampled one, so it is never a placeholder.
        num_cut = int(len(stored.token_ids) >= engine.context_length)
        call, body = await asyncio.to_thread(_request, rollout, stored, num_cut, engine)
        try:
            chunk = await asyncio.to_thread(read_chunk, await retries.engine.client.http.fetch(GENERATE, body), call)
        except EngineFailure as failure:
            await retries.failed(failure, (), rollout.options.adapter)
            continue
        if chunk.finish_reason != "abort":
            return await asyncio.to_thread(compare, records, stored, len(stored.token_ids) - num_cut, chunk)
        await retries.answered(num_tokens=0, is_aborted=True)


def _request(rollout: Rollout, stored: Tokens, num_cut: int, engine: EngineInfo) -> tuple[GenerateRequest, bytes]:
    """A new salt and new names for the files keep the engine's caches out of it."""
    salt, ids = (
        secrets.token_hex(8),
        stored.token_ids if stored.renderer_token_ids is None else stored.renderer_token_ids,
    )
    media = [Attachment(item.modality, f"{salt}-{item.hash}") for item in stored.media]
    urls = {f"{salt}-{item.hash}": rollout.read_media(item.hash).url for item in stored.media}
    request = GenerateRequest(token_ids=ids[: len(ids) - num_cut].tolist(), media=media, sampling=ONE_TOKEN)
    request = structs.replace(request, with_prompt_logprobs=True)
    return request, write_request(request, urls, {"model": rollout.options.adapter or engine.model, "cache_salt": salt})


_DOC = Doc(
    "Send a rollout's samples through the engine again, and compare",
    Audit,
    query=AuditQuery,
    errors=(ContextLengthExceeded, TurnNotFound, ModelChanged, EngineError, EngineUnavailable),
)
ROUTES = (Route("POST", "/rollouts/{id}/audit", post_audit, doc=_DOC),)
