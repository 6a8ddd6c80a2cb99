"""The native turn route, and the answering of any turn: whole, or as server-sent events."""

import asyncio
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress

from aiohttp import web
from msgspec import structs

from turnbridge.api.access import TICKET
from turnbridge.api.http import (
    RECEIVED,
    SERVICE,
    TURN_ID,
    Doc,
    Route,
    break_off,
    decode_body,
    idempotency_key,
    json_response,
    native_error,
    read_body,
    report,
    trace_headers,
)
from turnbridge.api.pieces import BATCH, Pieces, as_base64, batches
from turnbridge.budget import Hold, Stage
from turnbridge.concurrency import HEAVY, offload
from turnbridge.dialects.base import HOLE, ReplyWriter
from turnbridge.errors import BridgeError
from turnbridge.history.digests import digest
from turnbridge.intake import Intake
from turnbridge.rollout.flatten import SampledReply, sampled_reply, wire_turn, without
from turnbridge.rollout.records import TurnTokens
from turnbridge.store import Rollout
from turnbridge.turn.inflight import PendingTurn
from turnbridge.turn.plan import Prompt, StoredTurn, TurnRequest
from turnbridge.wire.events import KEEPALIVE, event
from turnbridge.wire.rollouts import ErrorBody, TurnBody
from turnbridge.wire.sampling import Sampling
from turnbridge.wire.tokens import Turn, TurnDelta

_STREAM_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
_STREAM_BATCH = 2**15
_TOKEN_COST = 64  # bytes of arrays and JSON
_BATCH_COST = 4  # routing is in memory as it was read, in base64, in a batch, and in the socket's buffer


async def post_turn(request: web.Request) -> web.StreamResponse:
    with request.app[SERVICE].store.open(request.match_info["id"]) as rollout:
        return await answer(request, rollout, [await _read_turn(request, rollout)], _NativeWriter())


async def _read_turn(request: web.Request, rollout: Rollout) -> TurnRequest:
    service, key = request.app[SERVICE], idempotency_key(request)
    sent = await decode_body(request, body := (await read_body(request)).joined(), TurnBody)
    intake = Intake(service.renderer.modalities, service.settings, body, service.renderer.no_media)
    sampling = sent.sampling or Sampling()
    messages = await offload(len(body) + intake.cost, intake.messages, sent.messages)
    extras = [
        *filter(None, (sent.label, sent.continue_final_message)),
        *([] if sent.speech is None else [[sent.speech]]),
    ]
    return TurnRequest(
        parent=sent.parent,
        messages=messages,
        files=intake.files,
        setup=rollout.setup,
        sampling=sampling,
        stream=bool(sent.stream),
        continues=bool(sent.continue_final_message),
        omit=sent.omit or (),
        label=sent.label,
        speech=sent.speech,
        trace=trace_headers(request),
        key=key,
        fingerprint=digest([sent.parent, messages, sampling, *extras]) if key else None,
    )


class _NativeWriter:
    includes_turn = True

    def whole(self, prompt: Prompt, turns: Sequence[SampledReply]) -> Iterator[bytes]:
        yield HOLE

    def begin(self, prompt: Prompt, turn_ids: Sequence[str]) -> bytes:
        return b""

    def delta(self, index: int, delta: TurnDelta) -> bytes:
        return event(delta, "delta")

    def end(self, turns: Sequence[SampledReply]) -> bytes:
        return event(HOLE, "turn")

    def error(self, error: BridgeError) -> bytes:
        return event(native_error(error), "error")

    def keepalive(self) -> bytes:
        return KEEPALIVE


async def answer(
    request: web.Request, rollout: Rollout, siblings: Sequence[TurnRequest], writer: ReplyWriter
) -> web.StreamResponse:
    """Runs the turns and writes their reply. By now the handler must hold no more of the body than they do."""
    service, changed = request.app[SERVICE], asyncio.Event()
    request[TICKET].shrink_to(siblings[0].size)
    with service.turns.watch(rollout, siblings, changed, is_draining=service.is_draining) as pending:
        request[TURN_ID] = pending[0].turn_id
        request[TICKET].keyed_turns = [turn.task for turn in pending if turn.key and turn.task]
        reply = _Reply(request, rollout, pending, writer, siblings[0])
        with suppress(ConnectionError):
            if await reply.send(changed):
                for turn in pending:
                    turn.delivered = True
                waited = max(turn.run.engine_seconds if turn.run else 0 for turn in pending)
                service.metrics.bridge_seconds.observe(max(time.perf_counter() - request[RECEIVED] - waited, 0))
    return reply.response


class _Reply:
    """Headers wait for the first token or keep-alive, so that an early failure is a plain HTTP error."""

    def __init__(
        self,
        request: web.Request,
        rollout: Rollout,
        pending: list[PendingTurn],
        writer: ReplyWriter,
        asked: TurnRequest,
    ) -> None:
        self.response = web.StreamResponse(headers=_STREAM_HEADERS) if asked.stream else json_response(b"")
        self._request, self._rollout = request, rollout
        self._pending = pending
        self._writer = writer
        self._is_stream, self._omit = asked.stream, asked.omit
        self._has_begun = False
        self._offsets = [0] * len(pending)
        """How much of each turn's deltas has gone out."""

    async def send(self, changed: asyncio.Event) -> bool:
        """True when the last byte has gone out."""
        try:
            while (turns := self._ended()) is None:
                await (self._stream(changed) if self._is_stream else changed.wait())
                changed.clear()
        except BridgeError as error:
            if not self.response.prepared:
                raise
            report(self._request, error)
            await self.response.write_eof(self._writer.error(error))
            return False
        try:
            await self._send_rest(turns)
        except BridgeError as error:  # the routing could not be read back
            if not self.response.prepared:
                raise
            break_off(self._request, error)
            return False
        return True

    def _ended(self) -> list[StoredTurn] | None:
        """None while any is under way. Raises the first failure."""
        for turn in self._pending:
            if isinstance(turn.outcome, BridgeError):
                raise turn.outcome
        turns = [turn.outcome for turn in self._pending if isinstance(turn.outcome, StoredTurn)]
        return turns if len(turns) == len(self._pending) else None

    async def _stream(self, changed: asyncio.Event) -> None:
        """Writes deltas and keep-alives until the turns have ended."""
        interval = self._request.app[SERVICE].settings.keepalive_interval
        loop = asyncio.get_running_loop()
        due = loop.time() + interval
        timer = loop.call_at(due, changed.set)
        try:
            while self._ended() is None:
                changed.clear()
                data = b""
                for piece in self._unsent_deltas():
                    if len(data := data + piece) > _STREAM_BATCH:
                        changed.set()  # the rest follows when others have had their turn
                        break
                if data := data or (self._writer.keepalive() if loop.time() >= due else b""):
                    due = loop.time() + interval
                    await self._write(data)
                if loop.time() >= timer.when() - 0.001:
                    timer = loop.call_at(max(due, loop.time() + 0.002), changed.set)
                await (asyncio.sleep(0) if changed.is_set() else changed.wait())
        finally:
            timer.cancel()

    def _unsent_deltas(self) -> Iterator[bytes]:
        for index, turn in enumerate(self._pending):
            while turn.deltas and self._offsets[index] < turn.deltas.end:
                delta, self._offsets[index] = turn.deltas.read(self._offsets[index])
                if turn.key is None:  # no other caller can join it
                    turn.deltas.drop_before(self._offsets[index])
                yield self._event(index, delta)

    def _event(self, index: int, delta: TurnDelta) -> bytes:
        if self._has_begun:
            return self._writer.delta(index, delta)
        self._has_begun, prompt = True, self._pending[index].prompt
        assert prompt
        return self._writer.begin(prompt, [turn.turn_id for turn in self._pending]) + self._writer.delta(index, delta)

    async def _write(self, data: bytes) -> None:
        await self.response.prepare(self._request)
        await self.response.write(data)

    # The end of a stream, or all of a whole reply

    async def _send_rest(self, turns: list[StoredTurn]) -> None:
        if self._omit:
            turns = [structs.replace(turn, record=without(turn.record, self._omit)) for turn in turns]
        is_whole = self._writer.includes_turn
        num_bytes = sum(_reply_size(turn.record.tokens, is_whole=is_whole) for turn in turns)
        cost = HEAVY if is_whole and any(turn.lacks_routing for turn in turns) else num_bytes // _BATCH_COST
        with closing(Hold(self._request.app[SERVICE].engines.budget, self._rollout.id)) as hold:
            await hold.take(num_bytes, Stage.REPLY)
            remaining = batches(self._with_whole_turns(self._rest(turns), turns))
            data, is_last = await offload(cost, remaining.__next__)
            if isinstance(self.response, web.Response):
                if is_last:
                    self.response.body, data = data, b""
                else:
                    self.response = web.StreamResponse(headers=self.response.headers)
            while not is_last:
                await self._write(data)
                data, is_last = await offload(cost, remaining.__next__)
            await self.response.prepare(self._request)
            await self.response.write_eof(data)
            if isinstance(self.response, web.Response):
                self.response.body = None  # aiohttp keeps a response until its connection's next request

    def _rest(self, stored: list[StoredTurn]) -> Iterator[bytes]:
        turns = [sampled_reply(turn.record, turn.speech) for turn in stored]
        if not self._is_stream:
            assert self._pending[0].prompt
            yield from self._writer.whole(self._pending[0].prompt, turns)
            return
        yield from self._unsent_deltas()
        for index, turn in enumerate(self._pending):
            if turn.deltas is None:  # it is a replay, or was started by a whole request
                yield self._event(index, _as_one_delta(turns[index]))
        yield self._writer.end(turns)

    def _with_whole_turns(self, pieces: Iterator[bytes], stored: list[StoredTurn]) -> Pieces:
        """Fills the writer's holes, one turn at a time."""
        remaining = iter(stored)
        for piece in pieces:
            first, *others = piece.split(HOLE)
            yield first
            for after, turn in zip(others, remaining, strict=False):
                record, rows = turn.record, turn.record.tokens.rows
                head, rest = wire_turn(record, self._rollout.options, turn.speech).json_around_routing()
                yield head
                if rows:
                    yield from as_base64(self._rollout.stream_routing(record.id) if turn.lacks_routing else [rows.data])
                yield from (rest, after)


def _reply_size(tokens: TurnTokens, *, is_whole: bool) -> int:
    """About how much memory it takes to write a turn out: whole, or only what was sampled."""
    size = _TOKEN_COST * tokens.num_sampled + (16 * len(tokens.top_logprobs[0]) if tokens.top_logprobs else 0)
    if is_whole:
        size += _TOKEN_COST * (tokens.first_sampled - tokens.start)
        size += _BATCH_COST * min(tokens.rows.num_bytes, BATCH) if tokens.rows else 0
    return size


def _as_one_delta(turn: SampledReply) -> TurnDelta:
    reply, ids, logprobs = turn.message, turn.token_ids.tolist(), turn.logprobs.tolist()
    return TurnDelta(ids, logprobs, reply.reasoning_content or "", reply.content or "", turn.top_logprobs)


_DOC = Doc("Take a turn", Turn, body=TurnBody, events={"delta": TurnDelta, "turn": Turn, "error": ErrorBody})
ROUTES = (Route("POST", "/rollouts/{id}/turns", post_turn, is_turn=True, doc=_DOC),)
