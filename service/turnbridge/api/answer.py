"""Run a request's turns and write their reply, whole or as server-sent events. Every dialect ends here."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Protocol

from aiohttp import web

from turnbridge.api.admission import TICKET
from turnbridge.api.body import RECEIVED
from turnbridge.api.errors import TURN_ID, report
from turnbridge.api.routes import BRIDGE, json_response
from turnbridge.bridge.flight import Ask, Flight
from turnbridge.bridge.live import LiveRollout
from turnbridge.errors import BridgeError
from turnbridge.wire.arrays import to_json
from turnbridge.wire.tokens import Turn, TurnDelta

_STREAM_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


class Presenter(Protocol):
    """A dialect's way of writing the reply to one request. `index` counts the request's asks."""

    def whole(self, turns: Sequence[Turn]) -> bytes:
        """The JSON body of a reply that is not streamed."""

    def begin(self, turn_ids: Sequence[str], num_prompt: int) -> bytes:
        """The events before the first delta."""

    def delta(self, index: int, delta: TurnDelta) -> bytes: ...

    def end(self, turns: Sequence[Turn]) -> bytes:
        """The last events. The turns are stored, and their deltas have all gone out."""

    def error(self, error: BridgeError) -> bytes:
        """The last events of a stream that failed after its headers."""

    def keepalive(self) -> bytes: ...


def event(data: object, name: str | None = None) -> bytes:
    """One server-sent event. `bytes` are taken as ready JSON."""
    head = b"event: %s\n" % name.encode() if name else b""
    return b"%sdata: %s\n\n" % (head, data if isinstance(data, bytes) else to_json(data))


async def answer(
    request: web.Request, rollout: LiveRollout, asks: Sequence[Ask], presenter: Presenter
) -> web.StreamResponse:
    """The asks are siblings. By now the handler must hold no more of the request's body than they do."""
    bridge, changed = request.app[BRIDGE], asyncio.Event()
    request[TICKET].shrink_to(asks[0].size)
    with ExitStack() as stack:
        flights = [stack.enter_context(bridge.turns.watch(rollout, ask, changed)) for ask in asks]
        request[TURN_ID] = flights[0].turn_id
        request[TICKET].keyed_turns = [flight.task for flight in flights if flight.key and flight.task]
        response: web.StreamResponse
        if asks[0].stream:
            response = web.StreamResponse(headers=_STREAM_HEADERS)
            send = _Stream(request, response, flights, presenter).send(changed)
        else:
            while (turns := _turns(flights)) is None:
                await changed.wait()
                changed.clear()
            response = json_response(presenter.whole(turns))
            send = _send_whole(request, response)
        with suppress(ConnectionError):
            if await send:
                _saw(request, flights)
    return response


def _turns(flights: list[Flight]) -> list[Turn] | None:
    """None while any is under way. Raises the first failure."""
    for flight in flights:
        if isinstance(flight.outcome, BridgeError):
            raise flight.outcome
    turns = [flight.outcome for flight in flights if isinstance(flight.outcome, Turn)]
    return turns if len(turns) == len(flights) else None


def _saw(request: web.Request, flights: list[Flight]) -> None:
    for flight in flights:
        flight.was_seen = True
    own = time.perf_counter() - request[RECEIVED] - max(flight.engine_seconds for flight in flights)
    request.app[BRIDGE].metrics.bridge_seconds.observe(max(own, 0))


async def _send_whole(request: web.Request, response: web.StreamResponse) -> bool:
    await response.prepare(request)
    await response.write_eof()
    return True


class _Stream:
    """Headers wait for the first token or keep-alive, so that an early failure is a plain HTTP error."""

    def __init__(
        self, request: web.Request, response: web.StreamResponse, flights: list[Flight], presenter: Presenter
    ) -> None:
        self._request = request
        self._response = response
        self._flights = flights
        self._presenter = presenter
        self._num_sent = [0] * len(flights)

    async def send(self, changed: asyncio.Event) -> bool:
        """True when the last event has gone out."""
        interval = self._request.app[BRIDGE].settings.keepalive_interval
        loop = asyncio.get_running_loop()
        due = loop.time() + interval
        timer = loop.call_at(due, changed.set)
        try:
            while (turns := _turns(self._flights)) is None:
                if data := self._fresh() or (loop.time() >= due and self._presenter.keepalive()):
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
            await self._response.write_eof(self._presenter.error(error))
            return False
        finally:
            timer.cancel()
        await self._response.prepare(self._request)
        await self._response.write_eof(self._fresh() + self._presenter.end(turns))
        return True

    async def _write(self, data: bytes) -> None:
        await self._response.prepare(self._request)
        await self._response.write(data)

    def _fresh(self) -> bytes:
        events = []
        for index, flight in enumerate(self._flights):
            if deltas := flight.deltas[self._num_sent[index] :]:
                if not any(self._num_sent):
                    events.append(self._presenter.begin([each.turn_id for each in self._flights], flight.num_prompt))
                events += [self._presenter.delta(index, delta) for delta in deltas]
                self._num_sent[index] += len(deltas)
        return b"".join(events)
