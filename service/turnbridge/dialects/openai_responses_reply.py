"""Replies of OpenAI's Responses. A whole reply is the last event of a stream with one delta."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import count
from typing import Any, Literal

from turnbridge.chat import free_text_of
from turnbridge.dialects.base import WHOLE_TURN
from turnbridge.dialects.fields import Alias
from turnbridge.dialects.openai_common import openai_error
from turnbridge.errors import BridgeError, ContextLengthExceeded
from turnbridge.rollout.flatten import SampledReply
from turnbridge.turn.plan import Prompt
from turnbridge.wire.arrays import to_json
from turnbridge.wire.events import KEEPALIVE, event
from turnbridge.wire.messages import ToolCall
from turnbridge.wire.tokens import TurnDelta, Usage

Json = dict[str, Any]
Events = Iterator[tuple[str, Json]]
"""Each event's type without `response.`, and its fields. Later events change them, so write each at once."""
TextKind = Literal["rs", "msg"]
ItemKind = TextKind | Literal["fc"]
"""Reasoning, a message or a call. An item's id is its kind, its turn's id, and its number among that kind."""

_ITEMS: dict[TextKind, Json] = {
    "rs": {"type": "reasoning", "summary": []},
    "msg": {"type": "message", "role": "assistant"},
}
_PARTS: dict[TextKind, Json] = {"rs": {"type": "reasoning_text"}, "msg": {"type": "output_text", "annotations": []}}
_TEXT_FIELDS: dict[TextKind, Json] = {"rs": {}, "msg": {"logprobs": []}}


def responses_error(error: BridgeError) -> dict[str, Any]:
    """The rest of the service calls a history `messages`, and Responses calls it `input`."""
    body = openai_error(error)
    if error.param == "messages" and not error.message.startswith("messages"):  # unless a field of that name was sent
        body["error"]["param"] = "input"
    return body


class _Output:
    """A turn's items as they grow."""

    def __init__(self, turn_id: str, aliases: Mapping[str, Alias]) -> None:
        self.turn_id = turn_id
        self.items: list[Json] = []
        self._aliases = aliases
        self._counts: Counter[ItemKind] = Counter()
        self._open: TextKind | None = None
        self._pieces: list[str] = []

    def add(self, reasoning: str | None, content: str | None) -> Events:
        texts: dict[TextKind, str | None] = {"rs": reasoning, "msg": content}
        for kind, text in texts.items():
            if text:
                yield from self._enter(kind)
                self._pieces.append(text)
                yield f"{_PARTS[kind]['type']}.delta", self._at(content_index=0, delta=text, **_TEXT_FIELDS[kind])

    def finish(self, turn: SampledReply) -> Events:
        calls = turn.message.tool_calls or ()
        if not (calls or self._counts["msg"]):  # so that the reply has a place in the harness's history
            yield from self._enter("msg")
        yield from self._close("incomplete" if turn.finish_reason == "length" and not calls else "completed")
        for call in calls:
            yield from self._call(call)

    def _at(self, **fields: object) -> Json:
        return {"item_id": self.items[-1]["id"], "output_index": len(self.items) - 1} | fields

    def _start(self, kind: ItemKind, fields: Json) -> Events:
        self.items.append({"id": f"{kind}_{self.turn_id}_{self._counts[kind]}", "status": "in_progress"} | fields)
        self._counts[kind] += 1
        yield "output_item.added", {"output_index": len(self.items) - 1, "item": self.items[-1]}

    def _end(self, **fields: object) -> Events:
        self.items[-1] |= fields
        yield "output_item.done", {"output_index": len(self.items) - 1, "item": self.items[-1]}

    def _enter(self, kind: TextKind) -> Events:
        if self._open != kind:
            yield from self._close("completed")
            self._open, self._pieces = kind, []
            yield from self._start(kind, _ITEMS[kind] | {"content": []})
            yield "content_part.added", self._at(content_index=0, part=_PARTS[kind] | {"text": ""})

    def _close(self, status: str) -> Events:
        kind, self._open = self._open, None
        if kind:
            part = _PARTS[kind] | {"text": "".join(self._pieces)}
            yield f"{part['type']}.done", self._at(content_index=0, text=part["text"], **_TEXT_FIELDS[kind])
            yield "content_part.done", self._at(content_index=0, part=part)
            yield from self._end(status=status, content=[part])

    def _call(self, call: ToolCall) -> Events:
        alias = self._aliases.get(call.function.name) or Alias(None, call.function.name, False)
        kind, field = ("custom_tool_call", "input") if alias.is_custom else ("function_call", "arguments")
        text = free_text_of(str(call.function.arguments)) if alias.is_custom else call.function.arguments
        names = {"name": alias.name} | ({"namespace": alias.namespace} if alias.namespace else {})
        yield from self._start("fc", {"type": kind, "call_id": call.id, field: ""} | names)
        yield f"{kind}_{field}.delta", self._at(delta=text)
        yield f"{kind}_{field}.done", self._at(**{field: text}, name=alias.name)
        yield from self._end(**{field: text}, status="completed")


class ResponsesWriter:
    def __init__(
        self, echo: Json, aliases: Mapping[str, Alias], *, include_reasoning: bool, include_turn: bool
    ) -> None:
        """`echo` holds the request's fields that a response repeats."""
        self._head = echo | {"object": "response", "created_at": int(time.time()), "model": ""}
        self._output = _Output("", aliases)
        self._include_reasoning = include_reasoning
        self.includes_turn = include_turn
        self._numbers = count()

    def whole(self, prompt: Prompt, turns: Sequence[SampledReply]) -> Iterator[bytes]:
        (turn,) = turns
        self._output.turn_id, self._head["model"] = turn.id, prompt.model
        for _ in (*self._add(turn.message.reasoning_content, turn.message.content), *self._output.finish(turn)):
            pass
        yield to_json(self._finished(turn))

    def begin(self, prompt: Prompt, turn_ids: Sequence[str]) -> bytes:
        self._output.turn_id, self._head["model"] = turn_ids[0], prompt.model
        return self._write((name, {"response": self._response("in_progress")}) for name in ("created", "in_progress"))

    def delta(self, index: int, delta: TurnDelta) -> bytes:
        return self._write(self._add(delta.reasoning_content, delta.content))

    def end(self, turns: Sequence[SampledReply]) -> bytes:
        items = self._write(self._output.finish(turns[0]))
        response = self._finished(turns[0])
        return items + self._write([(response["status"], {"response": response})])

    def error(self, error: BridgeError) -> bytes:
        """OpenAI's SDKs raise on the first event, and Codex reads the second."""
        body = responses_error(error)
        first = event(body["error"] | body | {"type": "error", "sequence_number": next(self._numbers)}, "error")
        code = "invalid_prompt" if error.status < 429 else "server_error"
        cause = body["error"] | {"code": error.code if isinstance(error, ContextLengthExceeded) else code}
        return first + self._write([("failed", {"response": self._response("failed") | {"error": cause}})])

    def keepalive(self) -> bytes:
        return KEEPALIVE

    def _add(self, reasoning: str | None, content: str | None) -> Events:
        return self._output.add(reasoning if self._include_reasoning else None, content)

    def _write(self, events: Iterable[tuple[str, Json]]) -> bytes:
        return b"".join(
            event({"type": f"response.{name}", "sequence_number": next(self._numbers)} | fields, f"response.{name}")
            for name, fields in events
        )

    def _response(self, status: str) -> Json:
        fields = {"id": self._output.turn_id, "status": status, "output": self._output.items}
        return fields | self._head | {"error": None, "incomplete_details": None, "usage": None}

    def _finished(self, turn: SampledReply) -> Json:
        response = self._response("completed") | {"usage": _usage(turn.usage)}
        response |= {"temperature": turn.sampling.temperature, "top_p": turn.sampling.top_p or 1.0}
        if turn.finish_reason == "length":
            response |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        return response | {"turn": WHOLE_TURN} if self.includes_turn else response


def _usage(usage: Usage) -> Json:
    """The details are required. Reasoning is not counted apart from the rest of the reply."""
    num_cached = usage.prompt_tokens_details.cached_tokens if usage.prompt_tokens_details else 0
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": num_cached, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": usage.total_tokens,
    }
