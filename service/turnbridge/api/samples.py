"""The export route. It makes and sends one sample at a time, so memory does not grow with their number."""

import asyncio
from collections.abc import Iterator
from contextlib import suppress

from aiohttp import web

from turnbridge.api.errors import report
from turnbridge.api.query import read_query
from turnbridge.api.routes import BRIDGE, Doc, Route
from turnbridge.bridge.export import Exporter
from turnbridge.errors import BridgeError, TurnNotFound
from turnbridge.wire.arrays import to_json, to_msgpack
from turnbridge.wire.rollouts import SamplesQuery
from turnbridge.wire.tokens import Export

_SLICE = 2**20


def _as_json(exporter: Exporter, *, table: bool) -> Iterator[tuple[bytes, ...]]:
    lead = b'{"samples":['
    for sample in exporter.samples():
        yield lead, sample.to_json()
        lead = b","
    yield (b"]" if exporter.num_samples else lead + b"]",)
    if table:
        yield (b',"media":{',)
        for index, media_hash in enumerate(exporter.media_hashes):
            yield b"," * bool(index), to_json(media_hash) + b":", to_json(exporter.url(media_hash))
    yield (b"}}" if table else b"}",)


def _as_msgpack(exporter: Exporter, *, table: bool) -> Iterator[tuple[bytes, ...]]:
    # The headers of MessagePack's fixmap, array 32 and map 32, whose items follow one by one.
    lead = bytes([0x81 + table]) + to_msgpack("samples") + b"\xdd" + exporter.num_samples.to_bytes(4)
    for sample in exporter.samples():
        yield lead, sample.to_msgpack()
        lead = b""
    yield (lead,)
    if table:
        yield (to_msgpack("media") + b"\xdf" + len(exporter.media_hashes).to_bytes(4),)
        for media_hash in exporter.media_hashes:
            yield to_msgpack(media_hash), to_msgpack(exporter.url(media_hash))


async def samples(request: web.Request) -> web.StreamResponse:
    bridge, query = request.app[BRIDGE], read_query(request, SamplesQuery)
    is_msgpack = "msgpack" in request.headers.get("Accept", "").lower()
    response = web.StreamResponse(headers={"Content-Type": f"application/{'msgpack' if is_msgpack else 'json'}"})
    with bridge.rollouts.use(request.match_info["id"]) as rollout, suppress(ConnectionError):
        exporter = Exporter(rollout, query, bridge.store, bridge.renderer.mm_token_type_id_map)
        steps = (_as_msgpack if is_msgpack else _as_json)(exporter, table=query.media == "table")
        try:
            while pieces := await asyncio.to_thread(next, steps, ()):
                await response.prepare(request)
                for piece in pieces:
                    for at in range(0, len(piece), _SLICE):
                        await response.write(memoryview(piece)[at : at + _SLICE])
                        await asyncio.sleep(0)  # a fast reader never makes `write` wait
        except BridgeError as error:
            if not response.prepared:
                raise
            report(request, error)
            if request.transport:
                request.transport.abort()  # the status has gone out, and a broken body is how HTTP takes it back
    return response


_DOC = Doc("Export a sample for each branch", Export, query=SamplesQuery, msgpack=True, errors=(TurnNotFound,))
ROUTES = (Route("GET", "/rollouts/{id}/samples", samples, doc=_DOC),)
