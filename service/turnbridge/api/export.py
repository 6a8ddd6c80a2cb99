"""The export routes. They make and send one sample at a time, so memory does not grow with the number of samples."""

import asyncio
import math
import re
import secrets
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Sequence
from contextlib import aclosing, asynccontextmanager, closing, contextmanager
from itertools import chain
from typing import Any

from aiohttp import web
from msgspec import Struct, structs

from turnbridge.api.http import SERVICE, Doc, Route, break_off, read_query
from turnbridge.api.pieces import as_base64, encoded
from turnbridge.budget import ByteBudget, Hold, Stage
from turnbridge.errors import BridgeError, Damaged, RolloutNotFound, TurnNotFound
from turnbridge.media import MediaFile
from turnbridge.rollout.credit import Selected, select
from turnbridge.rollout.flatten import chat_message, flatten, is_trainable, turn_span
from turnbridge.rollout.records import TurnRecord, conversation, widened
from turnbridge.rollout.tree import Node
from turnbridge.speech.reply import read_speech
from turnbridge.store import Rollout, Store
from turnbridge.wire.arrays import Buffer, to_json, to_msgpack
from turnbridge.wire.rollouts import BulkSamplesQuery, SampleOptions, SamplesQuery
from turnbridge.wire.tokens import BulkExport, Export, Sample

_COST_PER_BYTE = 32  # a stored byte, read, flattened and written as JSON
_URL_HOLE = secrets.token_hex(16)
"""With a file's hash, it stands in for the data URL while a sample is encoded. The file then goes out in pieces."""
MAX_HELD = 2**28
"""An export can hold as much as its rollout has, so large ones take turns. Four always run at once."""
EXPORT_BUDGET = web.AppKey("export_budget", ByteBudget)

Pieces = Iterator[Buffer]
FileOf = Callable[[str], MediaFile | None]


@asynccontextmanager
async def _holding(budget: ByteBudget, num_bytes: int) -> AsyncIterator[None]:
    """Each export has a share of its own, so one whose reader stalls does not hold up another of the same rollout."""
    with closing(Hold(budget, secrets.token_hex(8))) as hold:
        await hold.take(min(num_bytes, budget.large.all.capacity // 4), Stage.ENGINE_ANSWER)  # it counts in full
        yield


class Exporter:
    """A rollout's samples. Make it on the event loop. It can then be read in a thread while turns go on."""

    def __init__(self, rollout: Rollout, selected: Sequence[Selected], options: SampleOptions) -> None:
        self.media_hashes: dict[str, None] = {}
        """Those of the samples made so far, in order."""
        self.inlined: set[str] = set()
        """The files that the latest sample has a hole for."""
        self._rollout = rollout
        self._selected = selected
        self._summary = rollout.summary()
        self._turn_rewards = rollout.turn_rewards()
        self._options = options
        self.num_bytes = self._summary.bytes

    @property
    def cost(self) -> int:
        """At most about this much work, in the units of `offload`."""
        return _COST_PER_BYTE * self.num_bytes * len(self._selected)

    def _url_hole(self, media_hash: str) -> str:
        self.inlined.add(media_hash)
        return _URL_HOLE + media_hash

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
        self.inlined.clear()
        url = self._url_hole if options.media == "inline" else None
        spoken = (read_speech(record, rollout, with_wav=False) for record in records if record.speech)
        speech = [structs.replace(each, url=url(each.hash) if url else None) for each in spoken]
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
    url_hole = re.compile(rb'"%s([0-9a-f]{64})"' % _URL_HOLE.encode())

    def __init__(self) -> None:
        self._comma = b""

    def head(self, num_samples: int, num_fields: int) -> bytes:
        return b'{"samples":['

    def sample(self, sample: Sample, routing: Pieces, file_of: FileOf) -> Pieces:
        head, rest = sample.json_around_routing()
        yield self._comma
        yield from _with_urls(head, self, file_of)
        yield from as_base64(routing)
        yield from _with_urls(rest, self, file_of)
        self._comma = b","

    def url(self, file: MediaFile | None) -> Pieces:
        yield from chain([b'"'], _url(file), [b'"']) if file else [b"null"]

    def tail(self, num_missing: int, fields: dict[str, Any], hashes: Sequence[str] | None, file_of: FileOf) -> Pieces:
        yield b"]"
        yield from (b",%s:%s" % (to_json(name), to_json(value)) for name, value in fields.items())
        if hashes is not None:
            yield b',"media":{'
            for index, media_hash in enumerate(hashes):
                yield from (b"," * bool(index), to_json(media_hash), b":")
                yield from self.url(file_of(media_hash))
            yield b"}"
        yield b"}"


class _MessagePack:
    """The bytes below are the headers of its fixmap, array 32, map 32, str 8 and str 32, and its nil."""

    content_type = "application/msgpack"
    url_hole = re.compile(rb"\xd9\x60%s([0-9a-f]{64})" % _URL_HOLE.encode())

    def head(self, num_samples: int, num_fields: int) -> bytes:
        return bytes([0x81 + num_fields]) + to_msgpack("samples") + b"\xdd" + num_samples.to_bytes(4)

    def sample(self, sample: Sample, routing: Pieces, file_of: FileOf) -> Pieces:
        head, rest = sample.msgpack_around_routing()
        yield from _with_urls(head, self, file_of)
        yield from routing
        yield from _with_urls(rest, self, file_of)

    def url(self, file: MediaFile | None) -> Pieces:
        if file is None:
            yield b"\xc0"
            return
        size = len(file.data) if file.is_base64 else 4 * math.ceil(len(file.data) / 3)
        yield b"\xdb" + (len(file.url_start) + size).to_bytes(4)
        yield from _url(file)

    def tail(self, num_missing: int, fields: dict[str, Any], hashes: Sequence[str] | None, file_of: FileOf) -> Pieces:
        yield b"\xc0" * num_missing  # an array's length comes first, and cannot be taken back
        yield from (to_msgpack(name) + to_msgpack(value) for name, value in fields.items())
        if hashes is not None:
            yield to_msgpack("media") + b"\xdf" + len(hashes).to_bytes(4)
            for media_hash in hashes:
                yield to_msgpack(media_hash)
                yield from self.url(file_of(media_hash))


Encoding = _Json | _MessagePack


def _encoding(request: web.Request) -> Encoding:
    return _MessagePack() if "msgpack" in request.headers.get("Accept", "").lower() else _Json()


def _with_urls(data: bytes, encoding: Encoding, file_of: FileOf) -> Pieces:
    view, at = memoryview(data), 0
    for hole in encoding.url_hole.finditer(data) if _URL_HOLE.encode() in data else ():
        yield view[at : hole.start()]
        yield from encoding.url(file_of(hole[1].decode()))
        at = hole.end()
    yield view[at:]


def _url(file: MediaFile) -> Pieces:
    """`file.url`, in pieces."""
    yield file.url_start
    yield from [file.data] if file.is_base64 else as_base64([file.data])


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
    except BridgeError as error:  # its one rollout was deleted
        if not response.prepared:
            raise
        break_off(request, error)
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
                yield from encoding.sample(*sample, rollout.read_media)
            yield from encoding.tail(0, fields, list(exporter.media_hashes) if has_table else None, rollout.read_media)

        async with _holding(request.app[EXPORT_BUDGET], exporter.num_bytes):
            return await _send(request, encoding, encoded(pieces()))


# Many rollouts


class _Losses(Struct):
    damaged_turns: list[str] = []
    damaged_rollouts: list[str] = []
    deleted_rollouts: list[str] = []


class _BulkExport:
    """First it settles which samples there are, and then it sends them. No rollout is held open between the two."""

    def __init__(self, store: Store, budget: ByteBudget, query: BulkSamplesQuery, encoding: Encoding) -> None:
        self._budget = budget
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
                async with _holding(self._budget, exporter.num_bytes):
                    async for batch in encoded(self._whole_samples(rollout, exporter), exporter.cost):
                        yield batch
            await asyncio.sleep(0)
        hashes = list(self._media_hashes) if has_table else None
        tail = self._encoding.tail(
            num_samples - self._num_sent, structs.asdict(self._losses), hashes, self._store.read_media
        )
        async with _holding(self._budget, MAX_HELD if hashes else 0):
            async for batch in encoded(tail):
                yield batch

    async def _plan(self) -> dict[str, list[Selected]]:
        plan = {}
        for rollout_id in await self._store.matching(structs.replace(self._query, failed=bool(self._query.failed))):
            with self._noting_loss(rollout_id), self._store.open(rollout_id, keep=False) as rollout:
                plan[rollout_id], damaged = await _select(rollout, self._query, ())
                self._losses.damaged_turns += damaged
            await asyncio.sleep(0)
        return {rollout_id: selected for rollout_id, selected in plan.items() if selected}

    def _whole_samples(self, rollout: Rollout, exporter: Exporter) -> Pieces:
        """A sample is read whole before any of it goes out, so that losing its rollout cannot break the reply."""
        with self._noting_loss(rollout.id):
            for sample, routing in exporter.samples():
                files = {key: rollout.read_media(key) for key in exporter.inlined}
                yield from self._encoding.sample(sample, iter(list(routing)), files.__getitem__)
                del files  # before the next sample's are read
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


async def bulk_samples(request: web.Request) -> web.StreamResponse:
    query, encoding = read_query(request, BulkSamplesQuery), _encoding(request)
    export = _BulkExport(request.app[SERVICE].store, request.app[EXPORT_BUDGET], query, encoding)
    return await _send(request, encoding, export.batches())


_ONE = Doc("Export a sample for each branch", Export, query=SamplesQuery, msgpack=True, errors=(TurnNotFound,))
_MANY = Doc("Export the samples of every rollout that matches", BulkExport, query=BulkSamplesQuery, msgpack=True)
ROUTES = (Route("GET", "/rollouts/{id}/samples", samples, doc=_ONE), Route("GET", "/samples", bulk_samples, doc=_MANY))
