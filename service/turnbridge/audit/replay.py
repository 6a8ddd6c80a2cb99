"""The audit route. It sends each stored branch to the engine as one prompt that no cache can answer."""

import asyncio
import secrets
from contextlib import aclosing, closing

from aiohttp import web

from turnbridge.api.http import SERVICE, Doc, Route, json_response, read_query
from turnbridge.audit.compare import compare
from turnbridge.audit.report import Audit, AuditQuery, SampleAudit
from turnbridge.budget import Hold
from turnbridge.engine.client import Session
from turnbridge.engine.protocol import ONE_TOKEN, EngineFailure, GenerateRequest
from turnbridge.errors import (
    ContextLengthExceeded,
    EngineError,
    EngineUnavailable,
    ModelChanged,
    StaleWeights,
    TurnNotFound,
)
from turnbridge.rollout.flatten import flatten
from turnbridge.rollout.tree import Node
from turnbridge.service import Service
from turnbridge.store import Rollout
from turnbridge.wire.arrays import to_json
from turnbridge.wire.tokens import Tokens


async def post_audit(request: web.Request) -> web.Response:
    """It is a route, and not only a command, because a child engine's socket is private."""
    service, query = request.app[SERVICE], read_query(request, AuditQuery)
    with service.store.open(request.match_info["id"]) as rollout:
        rollout.require_same_model()
        damaged, nodes, picked = await rollout.require_exportable(query.leaf), rollout.tree.nodes, set(query.leaf)
        leaves = [node for node in nodes.values() if node.id in picked] or rollout.tree.leaves(nodes.keys() - damaged)
        samples = [await _audit_branch(service, rollout, rollout.tree.path(leaf.id)) for leaf in leaves]
    return json_response(to_json(Audit(rollout.id, samples)))


async def _audit_branch(service: Service, rollout: Rollout, path: list[Node]) -> SampleAudit:
    records = await rollout.records(path, with_routing=True)
    stored = Tokens(**await asyncio.to_thread(flatten, records, [True] * len(records)))
    ids = (stored.token_ids if stored.renderer_token_ids is None else stored.renderer_token_ids).tolist()
    salt = secrets.token_hex(8)  # with new names for the files too, it keeps the engine's caches out of the audit
    session = Session(rollout_id=rollout.id, adapter=rollout.options.adapter, cache_salt=salt, media_suffix=salt)
    with service.engine_calls(session) as calls, closing(Hold(service.engines.budget, rollout.id)) as hold:
        while True:
            # The engine needs room for one token. A branch's last token is a sampled one, so it is never a placeholder.
            num_cut = int(len(stored.token_ids) >= (await calls.ready()).context_length)
            call = GenerateRequest(
                token_ids=ids[: len(ids) - num_cut],
                media=[item for record in records for item in record.tokens.media],
                placeholder_ids=service.renderer.placeholder_ids,
                rewrites=service.renderer.rewrites,
                sampling=ONE_TOKEN,
                with_prompt_logprobs=True,
            )
            files = [await asyncio.to_thread(rollout.read_media, key) for key in calls.media_to_send(call)]
            try:
                async with aclosing(calls.generate(call, files, hold)) as chunks:
                    (chunk,) = [chunk async for chunk in chunks]
            except EngineFailure as failure:
                hold.release()
                await calls.failed(failure, ())
                continue
            if chunk.finish_reason != "abort":
                return await asyncio.to_thread(compare, records, stored, len(stored.token_ids) - num_cut, chunk)
            hold.release()
            await calls.answered(num_tokens=0, is_aborted=True)


_DOC = Doc(
    "Send a rollout's samples through the engine again, and compare",
    Audit,
    query=AuditQuery,
    errors=(ContextLengthExceeded, TurnNotFound, ModelChanged, EngineError, EngineUnavailable, StaleWeights),
)
ROUTES = (Route("POST", "/rollouts/{id}/audit", post_audit, doc=_DOC),)
