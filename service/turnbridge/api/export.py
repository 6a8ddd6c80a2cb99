"""The export routes. They make and send one sample at a time, so memory does not grow with the number of samples."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Sequence
from contextlib import aclosing, contextmanager
from functools import cache
from typing import Any

import pybase64
from aiohttp import web
from msgspec import Struct, structs

from turnbridge.api.http import SERVICE, Doc, Route, read_query, report
from turnbridge.concurrency import HEAVY, offload
from turnbridge.errors import BridgeError, Damaged, RolloutNotFound, TurnNotFound
from turnbridge.rollout.credit import Selected, select
from turnbridge.rollout.flatten import chat_message, flatten, is_trainable, turn_span
from turnbridge.rollout.records import TurnRecord, conversation, widened
from turnbridge.rollout.tree import Node
from turnbridge.speech.reply import read_speech
from turnbridge.store import Rollout, Store
from turnbridge.wire.arrays import Buffer, to_json, to_msgpack
from turnbridge.wire.rollouts import BulkSamplesQuery, SampleOptions, SamplesQuery
from turnbridge.wire.tokens import BulkExport, Export, Sample

_BATCH = 2**20
_COST_PER_BYTE = 32  # a stored byte, read, flattened and written as JSON

Pieces = Iterator[Buffer]
UrlOf = Callable[[str], str | None]


class Exporter:
    """A rollout's samples. Make it on the event loop. It can then be read in a thread while turns go on."""

    def __init__(self, rollout: Rollout, selected: Sequence[Selected], options: SampleOptions) -> None:
        self.media_hashes: dict[str, None] = {}
        """Those of the samples made so far, in order."""
        self._rollout = rollout
        self._selected = selected
        self._summary = rollout.summary()
        self._turn_rewards = rollout.turn_rewards()
        self._options = options

    @property
    def cost(self) -> int:
        """At most about this much work, in the units of `offload`."""
        return _COST_PER_BYTE * self._summary.bytes * len(self._selected)

    def url(self, media_hash: str) -> str:
        return self._rollout.read_media(media_hash).url.decode()

    def samples(self) -> Iterator[tuple[Sample, Pieces]]:
        """Each sample without its routing's data, which follows a turn at a time."""
        for index, selected in enumerate(self._selected):
            path = self._rollout.tree.path(selected.leaf)  # a stored turn's ancestors never change
            records = self._rollout.read_records(path)
            sample = self._sample(index, records)
            rows = sample.routed_experts
            yield sample, self._routing(path, records, rows.dtype) if rows else iter(())

    def _routing(self, path: list[Node], records: list[TurnRecord], dtype: str) -> Pieces:
        for record, data in zip(records, self._rollout.read_routing(path), strict=True):
            if rows := record.tokens.rows:
                yield widened(structs.replace(rows, data=data), dtype)

    def _sample(self, index: int, records: list[TurnRecord]) -> Sample:
        rollout, options, selected, setup = self._rollout, self._options, self._selected[index], records[0].setup
        trains = [record.id in selected.trained and is_trainable(record, rollout.options) for record in records]
        self.media_hashes |= {item.hash: None for record in records for item in record.tokens.media}
        url = cache(self.url) if options.media == "inline" else None
        speech = [read_speech(record, rollout, with_wav=bool(url)) for record in records if record.speech]
        self.media_hashes |= {each.hash: None for each in speech}
        messages = (chat_message(message, url) for message in conversation(records))
        is_raw = any(record.logprobs_mode == "raw_logprobs" for record in records)
        tokens = flatten(records, trains, url)
        if not options.routed_experts:
            tokens["routed_experts"] = None
        return Sample(
            **tokens,
            rollout=rollout.id,
            index=index,
            num_samples=len(self._selected),
            abandoned=selected.is_abandoned,
            turns=[record.id for record in records],
            turn_spans=[
                turn_span(record, self._turn_rewards.get(record.id), is_trained=is_trained)
                for record, is_trained in zip(records, trains, strict=True)
            ],
            speech=speech,
            finish_reason=records[-1].finish_reason,
            logprobs_mode="raw_logprobs" if is_raw else "processed_logprobs",
            mm_token_type_id_map=rollout.model.media_types or _media_types(tokens),
            models=list(dict.fromkeys(record.model for record in records if record.model)),
            adapter=records[-1].adapter or rollout.options.adapter,
            group=rollout.options.group,
            reward=self._summary.reward,
            metadata=self._summary.metadata,
            tools=setup.tools if options.messages and setup else None,
            messages=list(messages) if options.messages else None,
        )


def _media_types(tokens: dict[str, Any]) -> dict[int, int]:
    """Read off a sample, where its model's own map is not known."""
    if (types := tokens["mm_token_type_ids"]) is None:
        return {}
    return dict(zip(tokens["token_ids"][types > 0].tolist(), types[types > 0].tolist(), strict=True))


# The two encodings, a piece at a time


class _Json:
    content_type = "application/json"

    def __init__(self) -> None:
        self._comma = b""

    def head(self, num_samples: int, num_fields: int) -> bytes:
        return b'{"samples":['

    def sample(self, sample: Sample, routing: Pieces) -> Pieces:
        head, rest = sample.json_around_routing()
        yield from (self._comma, head)
        yield from _base64(routing)
        yield rest
        self._comma = b","

    def tail(self, num_missing: int, fields: dict[str, Any], hashes: Sequence[str] | None, url: UrlOf) -> Pieces:
        yield b"]"
        yield from (b",%s:%s" % (to_json(name), to_json(value)) for name, value in fields.items())
        if hashes is not None:
            yield b',"media":{'
            for index, media_hash in enumerate(hashes):
                yield from (b"," * bool(index), to_json(media_hash), b":", to_json(url(media_hash)))
            yield b"}"
        yield b"}"


class _MessagePack:
    """The bytes below are the headers of its fixmap, array 32 and map 32, and its nil."""

    content_type = "application/msgpack"

    def head(self, num_samples: int, num_fields: int) -> bytes:
        return bytes([0x81 + num_fields]) + to_msgpack("samples") + b"\xdd" + num_samples.to_bytes(4)

    def sample(self, sample: Sample, routing: Pieces) -> Pieces:
        head, rest = sample.msgpack_around_routing()
        yield head
        yield from routing
        yield rest

    def tail(self, num_missing: int, fields: dict[str, Any], hashes: Sequence[str] | None, url: UrlOf) -> Pieces:
        yield b"\xc0" * num_missing  # an array's length comes first, and cannot be taken back
        yield from (to_msgpack(name) + to_msgpack(value) for name, value in fields.items())
        if hashes is not None:
            yield to_msgpack("media") + b"\xdf" + len(hashes).to_bytes(4)
            for media_hash in hashes:
                yield from (to_msgpack(media_hash), to_msgpack(url(media_hash)))


Encoding = _Json | _MessagePack


def _encoding(request: web.Request) -> Encoding:
    return _MessagePack() if "msgpack" in request.headers.get("Accept", "").lower() else _Json()


def _base64(pieces: Pieces) -> Pieces:
    """Base64 joins only at multiples of three bytes."""
    left = b""
    for piece in pieces:
        data = memoryview(left + piece if left else piece)
        cut = len(data) - len(data) % 3
        left = bytes(data[cut:])
        yield pybase64.b64encode(data[:cut])
    yield pybase64.b64encode(left)


def _batches(pieces: Iterable[Buffer]) -> Iterator[tuple[bytes, bool]]:
    """Large enough to be worth a trip to a thread, and small enough to write without holding up the loop.

    Each comes with whether it is the last, which saves a small export its second trip.
    """
    batch: list[memoryview] = []
    size = 0
    for piece in pieces:
        for at in range(0, len(piece), _BATCH):
            batch.append(memoryview(piece)[at : at + _BATCH])
            size += len(batch[-1])
            if size >= _BATCH:
                yield b"".join(batch), False
                batch, size = [], 0
    yield b"".join(batch), True


async def _encoded(pieces: Iterable[Buffer], cost: int = HEAVY) -> AsyncGenerator[bytes]:
    """`cost` is that of all the pieces, in the units of `offload`."""
    batches, is_last = _batches(pieces), False
    while not is_last:
        batch, is_last = await offload(cost, batches.__next__)
        yield batch


async def _send(request: web.Request, encoding: Encoding, batches: AsyncGenerator[bytes]) -> web.StreamResponse:
    """The headers wait for the first batch, so that an early failure is a plain HTTP error."""
    response = web.StreamResponse(headers={"Content-Type": encoding.content_type})
    if request.method == "HEAD":
        return response
    try:
        async with aclosing(batches):
            async for batch in batches:
                await response.prepare(request)
                await response.write(batch)
    except ConnectionError:
        pass
    except BridgeError as error:
        if not response.prepared:
            raise
        report(request, error)
        if request.transport:
            request.transport.abort()  # its one rollout was deleted, and only a broken body can take back a 200
    return response


# One rollout


async def _select(rollout: Rollout, options: SampleOptions, picked: Sequence[str]) -> tuple[list[Selected], list[str]]:
    """The samples to make, and the damaged turns."""
    damaged = await rollout.require_exportable(picked)
    chosen = select(rollout.tree, picked=picked, damaged=damaged, labels=options.label, abandoned=options.abandoned)
    return chosen, sorted(damaged)


async def samples(request: web.Request) -> web.StreamResponse:
    query, encoding = read_query(request, SamplesQuery), _encoding(request)
    with request.app[SERVICE].store.open(request.match_info["id"]) as rollout:
        selected, damaged = await _select(rollout, query, query.leaf)
        exporter, has_table = Exporter(rollout, selected, query), query.media == "table"
        fields = {"damaged_turns": damaged} if damaged else {}

        def pieces() -> Pieces:
            yield encoding.head(len(selected), len(fields) + has_table)
            for sample in exporter.samples():
                yield from encoding.sample(*sample)
            yield from encoding.tail(0, fields, list(exporter.media_hashes) if has_table else None, exporter.url)

        return await _send(request, encoding, _encoded(pieces()))


# Many rollouts


class _Losses(Struct):
    damaged_turns: list[str] = []
    damaged_rollouts: list[str] = []
    deleted_rollouts: list[str] = []


class _BulkExport:
    """First it settles which samples there are, and then it sends them. No rollout is held open between the two."""

    def __init__(self, store: Store, query: BulkSamplesQuery, encoding: Encoding) -> None:
        self._store = store
        self._query = query
        self._encoding = encoding
        self._losses = _Losses()
        self._media_hashes: dict[str, None] = {}
        self._num_sent = 0

    async def batches(self) -> AsyncGenerator[bytes]:
        plan, has_table = await self._plan(), self._query.media == "table"
        num_samples = sum(map(len, plan.values()))
        yield self._encoding.head(num_samples, len(_Losses.__struct_fields__) + has_table)
        for rollout_id, selected in plan.items():
            with self._noting_loss(rollout_id), self._store.open(rollout_id, keep=False) as rollout:
                exporter = Exporter(rollout, selected, self._query)
                async for batch in _encoded(self._whole_samples(rollout_id, exporter), exporter.cost):
                    yield batch
            await asyncio.sleep(0)
        hashes = list(self._media_hashes) if has_table else None
        tail = self._encoding.tail(num_samples - self._num_sent, structs.asdict(self._losses), hashes, self._url)
        async for batch in _encoded(tail):
            yield batch

    async def _plan(self) -> dict[str, list[Selected]]:
        plan = {}
        for rollout_id in await self._store.matching(structs.replace(self._query, failed=bool(self._query.failed))):
            with self._noting_loss(rollout_id), self._store.open(rollout_id, keep=False) as rollout:
                plan[rollout_id], damaged = await _select(rollout, self._query, ())
                self._losses.damaged_turns += damaged
            await asyncio.sleep(0)
        return {rollout_id: selected for rollout_id, selected in plan.items() if selected}

    def _whole_samples(self, rollout_id: str, exporter: Exporter) -> Pieces:
        """A sample is read whole before any of it goes out, so that losing its rollout cannot break the reply."""
        with self._noting_loss(rollout_id):
            for sample, routing in exporter.samples():
                yield from self._encoding.sample(sample, iter(list(routing)))
                self._num_sent += 1
                if self._query.media == "table":
                    self._media_hashes |= exporter.media_hashes

    @contextmanager
    def _noting_loss(self, rollout_id: str) -> Iterator[None]:
        try:
            yield
        except RolloutNotFound:
            self._losses.deleted_rollouts.append(rollout_id)
        except Damaged:
            self._losses.damaged_rollouts.append(rollout_id)

    def _url(self, media_hash: str) -> str | None:
        file = self._store.read_media(media_hash)
        return file.url.decode() if file else None


async def bulk_samples(request: web.Request) -> web.StreamResponse:
    query, encoding = read_query(request, BulkSamplesQuery), _encoding(request)
    return await _send(request, encoding, _BulkExport(request.app[SERVICE].store, query, encoding).batches())


_ONE = Doc("Export a sample for each branch", Export, query=SamplesQuery, msgpack=True, errors=(TurnNotFound,))
_MANY = Doc("Export the samples of every rollout that matches", BulkExport, query=BulkSamplesQuery, msgpack=True)
ROUTES = (Route("GET", "/rollouts/{id}/samples", samples, doc=_ONE), Route("GET", "/samples", bulk_samples, doc=_MANY))
