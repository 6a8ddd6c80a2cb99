"""The export route. It makes and sends one sample at a time, so memory does not grow with their number."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import pybase64
from aiohttp import web
from msgspec import structs

from turnbridge.api.http import SERVICE, Doc, Route, read_query, report
from turnbridge.errors import BridgeError, TurnNotFound
from turnbridge.rollout.flatten import chat_message, flatten, is_trainable
from turnbridge.rollout.records import TurnRecord, widened
from turnbridge.rollout.tree import Node
from turnbridge.store import Rollout
from turnbridge.wire.arrays import Buffer, to_json, to_msgpack
from turnbridge.wire.rollouts import SamplesQuery
from turnbridge.wire.tokens import Export, Sample

_BATCH = 2**20

Pieces = Iterator[Buffer]


class Exporter:
    """A rollout's samples. Make it on the event loop. It can then be read in a thread while turns go on."""

    def __init__(self, rollout: Rollout, leaves: Sequence[Node], query: SamplesQuery) -> None:
        self.leaves = leaves
        self.media_hashes: dict[str, None] = {}
        """Those of the samples made so far, in order."""
        self._rollout = rollout
        self._summary = rollout.summary()
        self._query = query
        self._trained: set[str] = set()

    def url(self, media_hash: str) -> str:
        return self._rollout.read_media(media_hash).url.decode()

    def samples(self) -> Iterator[tuple[Sample, Pieces]]:
        """Each sample without its routing's data, which follows a turn at a time and is never whole in memory."""
        for leaf in self.leaves:
            path = self._rollout.tree.path(leaf.id)  # a stored turn's ancestors never change
            records = self._rollout.read_records(path)
            sample = self._sample(records)
            rows = sample.routed_experts
            yield sample, self._routing(path, records, rows.dtype) if rows else iter(())

    def _routing(self, path: list[Node], records: list[TurnRecord], dtype: str) -> Pieces:
        for record, data in zip(records, self._rollout.read_routing(path), strict=True):
            if rows := record.tokens.rows:
                yield widened(structs.replace(rows, data=data), dtype)

    def _sample(self, records: list[TurnRecord]) -> Sample:
        rollout, query, setup = self._rollout, self._query, records[0].setup
        # A turn that several samples share trains in the first.
        trains = [record.id not in self._trained and is_trainable(record, rollout.options) for record in records]
        self._trained.update(record.id for record in records)
        self.media_hashes |= {item.hash: None for record in records for item in record.tokens.media}
        url = cache(self.url) if query.media == "inline" else None
        messages = (chat_message(message, url) for record in records for message in record.conversation)
        is_raw = any(record.logprobs_mode == "raw_logprobs" for record in records)
        tokens = flatten(records, trains, url)
        if not query.routed_experts:
            tokens["routed_experts"] = None
        return Sample(
            **tokens,
            rollout=rollout.id,
            turns=[record.id for record in records],
            finish_reason=records[-1].finish_reason,
            logprobs_mode="raw_logprobs" if is_raw else "processed_logprobs",
            mm_token_type_id_map=rollout.model.media_types or _media_types(tokens),
            models=list(dict.fromkeys(record.model for record in records if record.model)),
            adapter=records[-1].adapter or rollout.options.adapter,
            group=rollout.options.group,
            reward=self._summary.reward,
            metadata=self._summary.metadata,
            tools=setup.tools if query.messages and setup else None,
            messages=list(messages) if query.messages else None,
        )


def _media_types(tokens: dict[str, Any]) -> dict[int, int]:
    """Read off a sample, where its model's own map is not known."""
    if (types := tokens["mm_token_type_ids"]) is None:
        return {}
    return dict(zip(tokens["token_ids"][types > 0].tolist(), types[types > 0].tolist(), strict=True))


def _as_json(exporter: Exporter, damaged: list[str], *, table: bool) -> Pieces:
    yield b'{"samples":['
    for index, (sample, routing) in enumerate(exporter.samples()):
        head, rest = sample.json_around_routing()
        yield from (b"," * bool(index), head)
        yield from _base64(routing)
        yield rest
    yield b'],"damaged_turns":%s' % to_json(damaged) if damaged else b"]"
    yield b',"media":{' if table else b""
    for index, media_hash in enumerate(exporter.media_hashes if table else ()):
        yield from (b"," * bool(index), to_json(media_hash), b":", to_json(exporter.url(media_hash)))
    yield b"}}" if table else b"}"


def _base64(pieces: Pieces) -> Pieces:
    """Base64 joins only at multiples of three bytes."""
    left = b""
    for piece in pieces:
        data = memoryview(left + piece if left else piece)
        cut = len(data) - len(data) % 3
        left = bytes(data[cut:])
        yield pybase64.b64encode(data[:cut])
    yield pybase64.b64encode(left)


def _as_msgpack(exporter: Exporter, damaged: list[str], *, table: bool) -> Pieces:
    # The headers of MessagePack's fixmap, array 32 and map 32, whose items follow one by one.
    yield bytes([0x81 + table + bool(damaged)]) + to_msgpack("samples") + b"\xdd" + len(exporter.leaves).to_bytes(4)
    for sample, routing in exporter.samples():
        head, rest = sample.msgpack_around_routing()
        yield head
        yield from routing
        yield rest
    if damaged:
        yield to_msgpack("damaged_turns") + to_msgpack(damaged)
    if table:
        yield to_msgpack("media") + b"\xdf" + len(exporter.media_hashes).to_bytes(4)
        for media_hash in exporter.media_hashes:
            yield from (to_msgpack(media_hash), to_msgpack(exporter.url(media_hash)))


def _batches(pieces: Pieces) -> Iterator[bytes]:
    """Large enough to be worth a trip to a thread, and small enough to write without holding up the loop."""
    batch: list[memoryview] = []
    size = 0
    for piece in pieces:
        for at in range(0, len(piece), _BATCH):
            batch.append(memoryview(piece)[at : at + _BATCH])
            size += len(batch[-1])
            if size >= _BATCH:
                yield b"".join(batch)
                batch, size = [], 0
    yield b"".join(batch)


async def samples(request: web.Request) -> web.StreamResponse:
    service, query = request.app[SERVICE], read_query(request, SamplesQuery)
    is_msgpack = "msgpack" in request.headers.get("Accept", "").lower()
    response = web.StreamResponse(headers={"Content-Type": f"application/{'msgpack' if is_msgpack else 'json'}"})
    with service.store.open(request.match_info["id"]) as rollout, suppress(ConnectionError):
        leaves, damaged = await rollout.intact_leaves(query.leaf)
        exporter = Exporter(rollout, leaves, query)
        batches = _batches((_as_msgpack if is_msgpack else _as_json)(exporter, damaged, table=query.media == "table"))
        try:
            while request.method != "HEAD" and (batch := await asyncio.to_thread(next, batches, b"")):
                await response.prepare(request)
                await response.write(batch)
        except BridgeError as error:
            if not response.prepared:
                raise
            report(request, error)
            if request.transport:
                request.transport.abort()  # it was deleted meanwhile, and only a broken body can take back a 200
    return response


_DOC = Doc("Export a sample for each branch", Export, query=SamplesQuery, msgpack=True, errors=(TurnNotFound,))
ROUTES = (Route("GET", "/rollouts/{id}/samples", samples, doc=_DOC),)
