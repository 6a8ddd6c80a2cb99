"""Creating, listing, showing, finishing and deleting rollouts."""

import asyncio
from typing import Any

from aiohttp import web
from msgspec import structs

from turnbridge.api.body import read_json
from turnbridge.api.query import read_query
from turnbridge.api.routes import BRIDGE, Doc, Route, json_response
from turnbridge.bridge.export import turn_summary
from turnbridge.errors import StorageFull, UnsupportedContent
from turnbridge.wire.arrays import to_json
from turnbridge.wire.rollouts import (
    FinishRequest,
    ListQuery,
    RolloutCreated,
    RolloutOptions,
    RolloutPage,
    RolloutSummary,
    RolloutTree,
)


def _addresses(request: web.Request, rollout_id: str) -> dict[str, str]:
    bridge = request.app[BRIDGE]
    scheme = "https" if request.headers.get("X-Forwarded-Proto") == "https" else request.scheme
    host = request.host.encode("ascii", "replace").decode()
    root = f"{(bridge.settings.public_url or f'{scheme}://{host}').rstrip('/')}/rollouts/{rollout_id}"
    return {"base_url": f"{root}/v1", "anthropic_base_url": root, "api_key": bridge.rollouts.key_of(rollout_id)}


async def create(request: web.Request) -> web.Response:
    rollout_id = await request.app[BRIDGE].rollouts.create(await read_json(request, RolloutOptions))
    return json_response(to_json(RolloutCreated(id=rollout_id, **_addresses(request, rollout_id))), 201)


async def list_rollouts(request: web.Request) -> web.Response:
    page = await asyncio.to_thread(request.app[BRIDGE].store.index.page, read_query(request, ListQuery))
    return json_response(to_json(page))


async def show(request: web.Request) -> web.Response:
    bridge = request.app[BRIDGE]
    with bridge.rollouts.use(request.match_info["id"]) as rollout:
        summary, undelivered = bridge.store.index.summary(rollout.row), set(rollout.tree.undelivered)
        records = await rollout.records(list(rollout.tree.nodes.values()))
        turns = [turn_summary(record, delivered=record.id not in undelivered) for record in records]
        fields: dict[str, Any] = structs.asdict(summary) | _addresses(request, rollout.id)
        return json_response(to_json(RolloutTree(**fields, options=rollout.options, turns=turns)))


async def finish(request: web.Request) -> web.Response:
    rollouts = request.app[BRIDGE].rollouts
    with rollouts.use(request.match_info["id"]) as rollout:
        return json_response(to_json(await rollouts.finish(rollout, await read_json(request, FinishRequest))))


async def delete(request: web.Request) -> web.Response:
    rollouts = request.app[BRIDGE].rollouts
    with rollouts.use(request.match_info["id"]) as rollout:
        await rollouts.delete(rollout)
    return web.Response(status=204)


ROUTES = (
    Route(
        "POST",
        "/rollouts",
        create,
        doc=Doc("Create a rollout", RolloutCreated, 201, RolloutOptions, errors=(UnsupportedContent, StorageFull)),
    ),
    Route("GET", "/rollouts", list_rollouts, doc=Doc("List rollouts", RolloutPage, query=ListQuery)),
    Route("GET", "/rollouts/{id}", show, doc=Doc("Read a rollout and its turns, without their tokens", RolloutTree)),
    Route(
        "POST",
        "/rollouts/{id}/finish",
        finish,
        doc=Doc("Finish a rollout", RolloutSummary, body=FinishRequest, errors=(StorageFull,)),
    ),
    Route("DELETE", "/rollouts/{id}", delete, doc=Doc("Delete a rollout", status=204, errors=(StorageFull,))),
)
