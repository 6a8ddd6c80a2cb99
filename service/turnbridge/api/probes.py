"""Liveness, readiness and metrics."""

from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from turnbridge.api.http import SERVICE, Doc, Route, json_response, native_error
from turnbridge.errors import BridgeError, Draining, EngineUnavailable, StaleWeights, StorageFull
from turnbridge.wire.arrays import to_json
from turnbridge.wire.policy import Readiness
from turnbridge.wire.rollouts import Health


async def healthz(request: web.Request) -> web.Response:
    return json_response(to_json(Health("ok")))


async def readyz(request: web.Request) -> web.Response:
    """Not being ready is an answer here, so it is neither logged nor counted as an error."""
    service = request.app[SERVICE]
    engines = service.engines.status()
    states = {engine.state for engine in engines}
    problems = [f"{each.url}: {each.problem}" if len(engines) > 1 else each.problem for each in engines if each.problem]
    try:
        if service.is_draining:
            raise Draining("The service is shutting down.")
        if states.isdisjoint(("ready", "updating")):
            raise (StaleWeights if "stale" in states else EngineUnavailable)(" ".join(problems))
        service.store.require_writable()
    except BridgeError as error:
        response = json_response(to_json(native_error(error)), error.status)
        response.headers["Retry-After"] = "1"
        return response
    return json_response(to_json(Readiness("ready", problems)))


async def metrics(request: web.Request) -> web.Response:
    body = generate_latest(request.app[SERVICE].metrics.registry)
    return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})


ROUTES = (
    Route("GET", "/healthz", healthz, "probe", doc=Doc("Check that the process is alive", Health)),
    Route(
        "GET",
        "/readyz",
        readyz,
        "probe",
        doc=Doc(
            "Check that turns can be served", Readiness, errors=(EngineUnavailable, StaleWeights, Draining, StorageFull)
        ),
    ),
    Route("GET", "/metrics", metrics, "public", doc=Doc("Read the Prometheus metrics", ("text/plain",))),
)
