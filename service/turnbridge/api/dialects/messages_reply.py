"""Replies of Anthropic's Messages."""

from collections.abc import Collection, Sequence
from typing import Any

from msgspec import Raw

from turnbridge.api.answer import event
from turnbridge.api.dialects.errors import anthropic_error
from turnbridge.errors import BridgeError
from turnbridge.wire.arrays import to_json
from turnbridge.wire.messages import ToolCall
from turnbridge.wire.tokens import Turn, TurnDelta

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


class MessagesReply:
    """A thinking block's signature is its turn's id. Nothing checks it: history is matched by what it says."""

    def __init__(self, model: str, stops: Collection[str], *, hides_thinking: bool, include_turn: bool) -> None:
        self._model = model
        self._stops = stops
        self._hides_thinking = hides_thinking
        self._include_turn = include_turn
        self._turn_id = ""
        self._index = -1
        self._open: str | None = None
        """The type of the block that deltas go to."""

    def whole(self, turns: Sequence[Turn]) -> bytes:
        (turn,) = turns
        reply, content = turn.message, list[dict[str, Any]]()
        if reply.reasoning_content:
            thinking = "" if self._hides_thinking else reply.reasoning_content
            content.append({"type": "thinking", "thinking": thinking, "signature": turn.id})
        if reply.content or not (content or reply.tool_calls):
            content.append({"type": "text", "text": reply.content})
        content += [_tool_use(call, Raw(str(call.function.arguments))) for call in reply.tool_calls or ()]
        usage = _usage(turn.usage.prompt_tokens, turn.usage.completion_tokens)
        return to_json(self._message(turn.id, content, usage) | self._stop(turn) | self._native(turn))

    def begin(self, turn_ids: Sequence[str], num_prompt: int) -> bytes:
        self._turn_id = turn_ids[0]
        return _event("message_start", message=self._message(self._turn_id, [], _usage(num_prompt, 0)))

    def delta(self, index: int, delta: TurnDelta) -> bytes:
        events = b""
        if delta.reasoning_content:
            events += self._enter({"type": "thinking", "thinking": "", "signature": ""})
            if not self._hides_thinking:
                events += self._add(type="thinking_delta", thinking=delta.reasoning_content)
        if delta.content:
            events += self._enter({"type": "text", "text": ""}) + self._add(type="text_delta", text=delta.content)
        return events

    def end(self, turns: Sequence[Turn]) -> bytes:
        (turn,) = turns
        events = []
        for call in turn.message.tool_calls or ():
            events += [self._close(), self._enter(_tool_use(call, {}))]
            events.append(self._add(type="input_json_delta", partial_json=call.function.arguments))
        if self._index < 0:
            events.append(self._enter({"type": "text", "text": ""}))
        usage = _usage(turn.usage.prompt_tokens, turn.usage.completion_tokens)
        last = _event("message_delta", delta=self._stop(turn), usage=usage, **self._native(turn))
        return b"".join([*events, self._close(), last, _event("message_stop")])

    def error(self, error: BridgeError) -> bytes:
        return event(anthropic_error(error), "error")

    def keepalive(self) -> bytes:
        return _event("ping")

    def _message(self, turn_id: str, content: list[dict[str, Any]], usage: dict[str, int]) -> dict[str, Any]:
        head = {"id": turn_id, "type": "message", "role": "assistant", "model": self._model}
        return head | {"content": content, "stop_reason": None, "stop_sequence": None, "usage": usage}

    def _stop(self, turn: Turn) -> dict[str, Any]:
        if turn.finish_reason == "stop" and turn.stop_reason in self._stops:
            return {"stop_reason": "stop_sequence", "stop_sequence": turn.stop_reason}
        return {"stop_reason": _STOP_REASONS[turn.finish_reason], "stop_sequence": None}

    def _native(self, turn: Turn) -> dict[str, Raw]:
        return {"turn": Raw(turn.to_json())} if self._include_turn else {}

    def _enter(self, block: dict[str, Any]) -> bytes:
        if self._open == block["type"]:
            return b""
        closing = self._close()
        self._index, self._open = self._index + 1, block["type"]
        return closing + _event("content_block_start", index=self._index, content_block=block)

    def _add(self, **delta: object) -> bytes:
        return _event("content_block_delta", index=self._index, delta=delta)

    def _close(self) -> bytes:
        was_open, self._open = self._open, None
        signature = self._add(type="signature_delta", signature=self._turn_id) if was_open == "thinking" else b""
        return signature + _event("content_block_stop", index=self._index) if was_open else b""


def _event(name: str, **fields: object) -> bytes:
    return event({"type": name} | fields, name)


def _tool_use(call: ToolCall, arguments: object) -> dict[str, Any]:
    return {"type": "tool_use", "id": call.id, "name": call.function.name, "input": arguments}


def _usage(num_prompt: int, num_sampled: int) -> dict[str, int]:
    """Harnesses add the cache counts to `input_tokens`, which here is the whole prompt."""
    caches = {"cache_creation_input_tokens": 0, "cache_read_input_tokens": 0}
    return {"input_tokens": num_prompt, "output_tokens": num_sampled} | caches
