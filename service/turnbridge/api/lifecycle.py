"""Creating, listing, counting, showing, finishing and deleting rollouts."""

import asyncio
from contextlib import suppress
from typing import Any

from aiohttp import web
from msgspec import structs

from turnbridge.api.http import SERVICE, Doc, Route, json_response, read_json, read_query
from turnbridge.errors import Draining, InvalidRequest, RolloutNotFound, StorageFull, TurnNotFound, UnsupportedContent
from turnbridge.rollout.flatten import turn_summary
from turnbridge.wire.arrays import to_json
from turnbridge.wire.overview import Overview, OverviewQuery
from turnbridge.wire.rollouts import (
    Deleted,
    Filters,
    FinishRequest,
    ListQuery,
    RolloutCreated,
    RolloutOptions,
    RolloutPage,
    RolloutSummary,
    RolloutTree,
)

_DRAIN_CHECK = 0.5  # seconds: a page that is held open must not hold up a shutdown


def _addresses(request: web.Request, rollout_id: str) -> dict[str, str]:
    service = request.app[SERVICE]
    scheme = "https" if request.headers.get("X-Forwarded-Proto") == "https" else request.scheme
    host = request.host.encode("ascii", "replace").decode()
    root = f"{(service.settings.public_url or f'{scheme}://{host}').rstrip('/')}/rollouts/{rollout_id}"
    return {"base_url": f"{root}/v1", "anthropic_base_url": root, "api_key": service.store.key_of(rollout_id)}


async def create(request: web.Request) -> web.Response:
    rollout_id = await request.app[SERVICE].create(await read_json(request, RolloutOptions))
    return json_response(to_json(RolloutCreated(id=rollout_id, **_addresses(request, rollout_id))), 201)


async def list_rollouts(request: web.Request) -> web.Response:
    service, query = request.app[SERVICE], read_query(request, ListQuery)
    if query.wait and query.order != "finished":
        raise InvalidRequest("wait needs order=finished.", "wait")
    clock = asyncio.get_running_loop().time
    deadline = clock() + query.wait
    with service.store.watch_finishes() as finished:
        page = await service.store.page(query)
        if query.wait and not page.rollouts and service.is_draining:  # an empty page would be asked for again at once
            raise Draining("The service is shutting down.")
        while not page.rollouts and clock() < deadline and not service.is_draining:
            with suppress(TimeoutError):
                await asyncio.wait_for(finished.wait(), min(deadline - clock(), _DRAIN_CHECK))
            if finished.is_set():
                finished.clear()
                page = await service.store.page(query)
    return json_response(to_json(page))


async def overview(request: web.Request) -> web.Response:
    return json_response(to_json(await request.app[SERVICE].store.overview(read_query(request, OverviewQuery))))


async def show(request: web.Request) -> web.Response:
    with request.app[SERVICE].store.open(request.match_info["id"]) as rollout:
        damaged = await rollout.damaged_turns()
        fields: dict[str, Any] = structs.asdict(rollout.summary()) | _addresses(request, rollout.id)
        nodes = [node for node in rollout.tree.nodes.values() if node.id not in damaged]
        rewards, records = rollout.turn_rewards(), await rollout.records(nodes)
    turns = [
        turn_summary(record, rewards.get(record.id), delivered=node.delivered)
        for node, record in zip(nodes, records, strict=True)
    ]
    tree = RolloutTree(**fields, options=rollout.options, turns=turns, damaged_turns=sorted(damaged))
    return json_response(to_json(tree))


async def finish(request: web.Request) -> web.Response:
    service = request.app[SERVICE]
    with service.store.open(request.match_info["id"]) as rollout:
        return json_response(to_json(await service.finish(rollout, await read_json(request, FinishRequest))))


async def delete(request: web.Request) -> web.Response:
    service = request.app[SERVICE]
    with service.store.open(request.match_info["id"]) as rollout:
        await service.delete(rollout)
    return web.Response(status=204)


async def delete_matching(request: web.Request) -> web.Response:
    """One rollout at a time, each in its own transaction, so that turns run in between."""
    service, filters = request.app[SERVICE], read_query(request, Filters)
    if filters == Filters():
        raise InvalidRequest("Say which rollouts to delete, with a filter such as group, finished or metadata.KEY.")
    count = 0
    for rollout_id in await service.store.matching(filters):
        with suppress(RolloutNotFound), service.store.open(rollout_id, keep=False) as rollout:
            await service.delete(rollout)
            count += 1
        await asyncio.sleep(0)
    return json_response(to_json(Deleted(count)))


ROUTES = (
    Route(
        "POST",
        "/rollouts",
        create,
        doc=Doc("Create a rollout", RolloutCreated, 201, RolloutOptions, errors=(UnsupportedContent, StorageFull)),
    ),
    Route("GET", "/rollouts", list_rollouts, doc=Doc("List rollouts", RolloutPage, query=ListQuery)),
    Route(
        "GET", "/overview", overview, doc=Doc("Count and sum the rollouts that match", Overview, query=OverviewQuery)
    ),
    Route("GET", "/rollouts/{id}", show, doc=Doc("Read a rollout and its turns, without their tokens", RolloutTree)),
    Route(
        "POST",
        "/rollouts/{id}/finish",
        finish,
        doc=Doc("Finish a rollout", RolloutSummary, body=FinishRequest, errors=(TurnNotFound, StorageFull)),
    ),
    Route(
        "DELETE",
        "/rollouts",
        delete_matching,
        doc=Doc("Delete every rollout that matches", Deleted, query=Filters, errors=(StorageFull,)),
    ),
    Route("DELETE", "/rollouts/{id}", delete, doc=Doc("Delete a rollout", status=204, errors=(StorageFull,))),
)
