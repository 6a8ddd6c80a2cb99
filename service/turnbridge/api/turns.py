"""The native turn route, and the answering of any turn: whole, or as server-sent events."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress

from aiohttp import web

from turnbridge.api.access import TICKET
from turnbridge.api.http import (
    RECEIVED,
    SERVICE,
    TURN_ID,
    Doc,
    Route,
    idempotency_key,
    json_response,
    native_error,
    read_json,
    report,
    trace_headers,
)
from turnbridge.concurrency import offload
from turnbridge.dialects.base import ReplyWriter
from turnbridge.errors import BridgeError
from turnbridge.history.digests import digest
from turnbridge.intake import Intake
from turnbridge.store import Rollout
from turnbridge.turn.inflight import PendingTurn
from turnbridge.turn.plan import Prompt, TurnRequest
from turnbridge.wire.events import KEEPALIVE, event
from turnbridge.wire.rollouts import ErrorBody, TurnBody
from turnbridge.wire.sampling import Sampling
from turnbridge.wire.tokens import Turn, TurnDelta

_STREAM_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


async def post_turn(request: web.Request) -> web.StreamResponse:
    with request.app[SERVICE].store.open(request.match_info["id"]) as rollout:
        return await answer(request, rollout, [await _read_turn(request, rollout)], _NativeWriter())


async def _read_turn(request: web.Request, rollout: Rollout) -> TurnRequest:
    service, key = request.app[SERVICE], idempotency_key(request)
    sent = await read_json(request, TurnBody)
    intake, sampling = Intake(service.renderer.modalities, service.settings), sent.sampling or Sampling()
    messages = await offload(request.content.total_bytes, intake.messages, sent.messages)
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
        label=sent.label,
        speech=sent.speech,
        trace=trace_headers(request),
        key=key,
        fingerprint=digest([sent.parent, messages, sampling, *extras]) if key else None,
    )


class _NativeWriter:
    def whole(self, prompt: Prompt, turns: Sequence[Turn]) -> bytes:
        return turns[0].to_json()

    def begin(self, prompt: Prompt, turn_ids: Sequence[str]) -> bytes:
        return b""

    def delta(self, index: int, delta: TurnDelta) -> bytes:
        return event(delta, "delta")

    def end(self, turns: Sequence[Turn]) -> bytes:
        return event(turns[0].to_json(), "turn")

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
        response: web.StreamResponse
        if siblings[0].stream:
            response = web.StreamResponse(headers=_STREAM_HEADERS)
            send = _Stream(request, response, pending, writer).send(changed)
        else:
            while (turns := _ended(pending)) is None:
                await changed.wait()
                changed.clear()
            assert pending[0].prompt
            response = json_response(writer.whole(pending[0].prompt, turns))
            send = _send_whole(request, response)
        with suppress(ConnectionError):
            if await send:
                for turn in pending:
                    turn.delivered = True
                waited = max(turn.run.engine_seconds if turn.run else 0 for turn in pending)
                service.metrics.bridge_seconds.observe(max(time.perf_counter() - request[RECEIVED] - waited, 0))
    return response


def _ended(pending: list[PendingTurn]) -> list[Turn] | None:
    """None while any is under way. Raises the first failure."""
    for turn in pending:
        if isinstance(turn.outcome, BridgeError):
            raise turn.outcome
    turns = [turn.outcome for turn in pending if isinstance(turn.outcome, Turn)]
    return turns if len(turns) == len(pending) else None


async def _send_whole(request: web.Request, response: web.StreamResponse) -> bool:
    await response.prepare(request)
    await response.write_eof()
    return True


class _Stream:
    """Headers wait for the first token or keep-alive, so that an early failure is a plain HTTP error."""

    def __init__(
        self, request: web.Request, response: web.StreamResponse, pending: list[PendingTurn], writer: ReplyWriter
    ) -> None:
        self._request = request
        self._response = response
        self._pending = pending
        self._writer = writer
        self._num_sent = [0] * len(pending)

    async def send(self, changed: asyncio.Event) -> bool:
        """True when the last event has gone out."""
        interval = self._request.app[SERVICE].settings.keepalive_interval
        loop = asyncio.get_running_loop()
        due = loop.time() + interval
        timer = loop.call_at(due, changed.set)
        try:
            while (turns := _ended(self._pending)) is None:
                if data := self._unsent() or (loop.time() >= due and self._writer.keepalive()):
                    due = loop.time() + interval
                    await self._write(data)
                if loop.time() >= timer.when() - 0.001:
                    timer = loop.call_at(max(due, loop.time() + 0.002), changed.set)
                await changed.wait()
                changed.clear()
        except BridgeError as error:
            if not self._response.prepared:
                raise
            report(self._request, error)
            await self._response.write_eof(self._writer.error(error))
            return False
        finally:
            timer.cancel()
        await self._response.prepare(self._request)
        await self._response.write_eof(self._unsent() + self._writer.end(turns))
        return True

    async def _write(self, data: bytes) -> None:
        await self._response.prepare(self._request)
        await self._response.write(data)

    def _unsent(self) -> bytes:
        events = []
        for index, turn in enumerate(self._pending):
            deltas = turn.deltas
            if not deltas and isinstance(turn.outcome, Turn):  # it is a replay, or was started by a whole request
                deltas = [_as_one_delta(turn.outcome)]
            if turn.prompt and (deltas := deltas[self._num_sent[index] :]):
                if not any(self._num_sent):
                    events.append(self._writer.begin(turn.prompt, [each.turn_id for each in self._pending]))
                events += [self._writer.delta(index, delta) for delta in deltas]
                self._num_sent[index] += len(deltas)
        return b"".join(events)


def _as_one_delta(turn: Turn) -> TurnDelta:
    reply, first = turn.message, -turn.usage.completion_tokens
    ids, logprobs = turn.token_ids[first:].tolist(), turn.logprobs[first:].tolist()
    return TurnDelta(ids, logprobs, reply.reasoning_content or "", reply.content or "", turn.top_logprobs)


_DOC = Doc("Take a turn", Turn, body=TurnBody, events={"delta": TurnDelta, "turn": Turn, "error": ErrorBody})
ROUTES = (Route("POST", "/rollouts/{id}/turns", post_turn, is_turn=True, doc=_DOC),)
