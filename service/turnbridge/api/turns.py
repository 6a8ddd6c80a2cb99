"""The native turn route."""

from collections.abc import Sequence

from aiohttp import web
from msgspec import structs

from turnbridge.api.answer import answer, event
from turnbridge.api.body import idempotency_key, read_json, trace_headers
from turnbridge.api.routes import BRIDGE, Doc, Route, native_error
from turnbridge.bridge.flight import Ask
from turnbridge.bridge.live import LiveRollout
from turnbridge.bridge.offload import offload
from turnbridge.errors import BridgeError
from turnbridge.rollout.marks import digest
from turnbridge.wire.rollouts import ErrorBody, TurnRequest
from turnbridge.wire.sampling import Sampling
from turnbridge.wire.tokens import Turn, TurnDelta


class _Native:
    def whole(self, turns: Sequence[Turn]) -> bytes:
        return turns[0].to_json()

    def begin(self, turn_ids: Sequence[str], num_prompt: int) -> bytes:
        return b""

    def delta(self, index: int, delta: TurnDelta) -> bytes:
        return event(delta, "delta")

    def end(self, turns: Sequence[Turn]) -> bytes:
        return event(self.whole(turns), "turn")

    def error(self, error: BridgeError) -> bytes:
        return event(native_error(error), "error")

    def keepalive(self) -> bytes:
        return b": keep-alive\n\n"


async def _read_ask(request: web.Request, rollout: LiveRollout) -> Ask:
    key = idempotency_key(request)
    sent = await read_json(request, TurnRequest)
    intake = request.app[BRIDGE].intake()
    ask = Ask(
        parent=sent.parent,
        messages=await offload(request.content.total_bytes, intake.messages, sent.messages),
        files=intake.files,
        setup=rollout.setup,
        sampling=sent.sampling or Sampling(),
        stream=bool(sent.stream),
        trace=trace_headers(request),
    )
    if key is None:
        return ask
    return structs.replace(ask, key=key, fingerprint=digest([ask.parent, ask.messages, ask.sampling]))


async def post_turn(request: web.Request) -> web.StreamResponse:
    with request.app[BRIDGE].rollouts.use(request.match_info["id"]) as rollout:
        return await answer(request, rollout, [await _read_ask(request, rollout)], _Native())


_DOC = Doc("Take a turn", Turn, body=TurnRequest, events={"delta": TurnDelta, "turn": Turn, "error": ErrorBody})
ROUTES = (Route("POST", "/rollouts/{id}/turns", post_turn, is_turn=True, doc=_DOC),)
