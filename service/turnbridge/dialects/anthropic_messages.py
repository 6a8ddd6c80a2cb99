"""Anthropic's Messages."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, Literal

import msgspec
from msgspec import Raw, Struct

from turnbridge.chat import Attachment, Call, Message, Role
from turnbridge.dialects.base import (
    VLLM_IGNORED,
    VLLM_REFUSED,
    WHOLE_TURN,
    Dialect,
    Request,
    RequestOptions,
    Stops,
    Tool,
    ToolChoice,
    error_detail,
    function_tool,
)
from turnbridge.dialects.fields import Fields, ToolSet, Unsupported, need, read_fields, unsupported, unusable
from turnbridge.errors import BridgeError, InvalidRequest, UnsupportedContent
from turnbridge.intake import Intake, decode_json
from turnbridge.rollout.flatten import SampledReply
from turnbridge.turn.plan import Prompt
from turnbridge.wire.arrays import to_json
from turnbridge.wire.events import event
from turnbridge.wire.messages import ToolCall
from turnbridge.wire.sampling import Positive
from turnbridge.wire.tokens import TurnDelta

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
_IGNORED = VLLM_IGNORED | {
    *("metadata", "cache_control", "service_tier", "speed", "inference_geo", "diagnostics"),
    *("user_profile_id", "workspace_id", "billing_policy", "betas", "anthropic_beta", "anthropic_version"),
}
"""Accounts, caches and capacity at Anthropic. None of them changes a reply."""
_REFUSED = VLLM_REFUSED | {
    "container": Unsupported("there are no hosted tools"),
    "mcp_servers": Unsupported("there are no hosted tools"),
    "compaction": Unsupported("the service never edits a history"),
}
_MODES: dict[str, Literal["auto", "none", "required"]] = {
    "auto": "auto",
    "none": "none",
    "any": "required",
    "tool": "required",
}


class _Source(Struct, frozen=True):
    type: str
    data: str | None = None
    url: str | None = None
    content: "str | list[_Block] | None" = None


class _Block(Struct, frozen=True):
    """`type` says which fields count."""

    type: str
    text: str | None = None
    thinking: str | None = None
    signature: str | None = None
    source: _Source | str | None = None
    title: str | None = None
    context: str | None = None
    id: str | None = None
    name: str | None = None
    input: dict[str, Any] | None = None
    tool_name: str | None = None
    tool_use_id: str | None = None
    content: "str | list[_Block] | dict[str, Any] | None" = None
    is_error: bool | None = None
    status: str | None = None


class _Message(Struct, frozen=True):
    role: Literal["system", "user", "assistant"]
    content: str | list[_Block] | None = None


class _Tool(Struct, frozen=True):
    type: str | None = None
    name: str = ""
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    input_examples: list[Any] | None = None


class _Choice(Struct, frozen=True):
    type: Literal["auto", "none", "any", "tool"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _Thinking(Struct, frozen=True):
    type: str
    display: str | None = None


class _Format(Struct, frozen=True):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class _OutputConfig(Struct, frozen=True, forbid_unknown_fields=True):
    effort: str | None = None
    format: _Format | None = None


class _Edit(Struct, frozen=True):
    type: str
    keep: Any = None

    @property
    def does_nothing(self) -> bool:
        return self.type.startswith("clear_thinking") and self.keep in ("all", {"type": "all"})


class _ContextManagement(Struct, frozen=True):
    edits: list[_Edit] | None = None


class _Thread(Struct, frozen=True):
    type: Literal["create", "continue"]
    previous_message_id: str | None = None


class MessagesRequest(Request, frozen=True, kw_only=True):
    system: str | list[_Block] = ""
    max_tokens: Positive | None = None
    stop_sequences: Stops = ()
    tool_choice: _Choice = _Choice("auto")
    thinking: _Thinking | None = None
    output_config: _OutputConfig = _OutputConfig()
    output_format: _Format | None = None
    context_management: _ContextManagement = _ContextManagement()
    thread: _Thread = _Thread("create")
    """Every turn is held anyway. The SDK's tool runner sends this unasked."""


class Messages(Dialect):
    history_field = "messages"
    splits_replies = True
    prefills = True
    keeps_tools = True
    previous_field = "thread.previous_message_id"
    parallel_field = "tool_choice.disable_parallel_tool_use"
    effort_field = "output_config.effort"
    sent: MessagesRequest

    def read(self, fields: Fields) -> None:
        self.sent = sent = read_fields(fields, MessagesRequest, _IGNORED, _REFUSED, self.settings)
        for index, edit in enumerate(sent.context_management.edits or ()):
            if not edit.does_nothing:
                raise unsupported(f"context_management.edits[{index}]", "the service never edits a history")
        is_continued = sent.thread.type == "continue"
        if is_continued and sent.system:
            raise unsupported("system", "a thread keeps the one that it was created with")
        choice, output = sent.tool_choice, sent.output_config.format or sent.output_format
        names = [need(choice.name, "tool_choice", "name")] if choice.type == "tool" else None
        self.options = RequestOptions(
            system=Message("system", _system_parts(sent.system), origin="system") if sent.system else None,
            previous=need(sent.thread.previous_message_id or None, "thread", "previous_message_id")
            if is_continued
            else None,
            max_tokens=sent.max_tokens,
            stops=sent.stop_sequences,
            choice=ToolChoice(_MODES[choice.type], names),
            parallel=not choice.disable_parallel_tool_use,
            schema=output.schema if output else None,
            thinking=sent.thinking.type != "disabled" if sent.thinking else None,
            effort=sent.output_config.effort,
        )

    def tools(self, sent: Raw, origin: str) -> list[Tool]:
        tools = decode_json(sent, list[_Tool], self.settings, origin)
        return [_tool(tool, f"{origin}[{index}]") for index, tool in enumerate(tools)]

    def messages(self, item: Raw, origin: str, intake: Intake) -> Iterator[Message]:
        sent = decode_json(item, _Message, self.settings, origin)
        if sent.role == "system" and not sent.content:  # it may be there for its settings alone
            return
        content = sent.content or "" if sent.role == "assistant" else need(sent.content, origin, "content")
        if isinstance(content, str) or not content:
            yield Message(sent.role, _content(content, origin, intake), origin=origin)
            return
        blocks = [(block, f"{origin}.content[{index}]") for index, block in enumerate(content)]
        if sent.role == "assistant":
            yield _reply(blocks, origin, intake)
        else:
            yield from _with_results(sent.role, blocks, origin, intake)

    def reply_writer(self, tools: ToolSet) -> "MessagesWriter":
        sent = self.sent
        hides_thinking = not sent.include_reasoning or (
            sent.thinking is not None and sent.thinking.display == "omitted"
        )
        return MessagesWriter(sent.stop_sequences, hides_thinking=hides_thinking, include_turn=sent.include_turn)


def _system_parts(system: str | list[_Block]) -> tuple[str, ...]:
    if isinstance(system, str):
        return (system,)
    return tuple(need(block.text, f"system[{index}]", "text") for index, block in enumerate(system))


def _tool(tool: _Tool, origin: str) -> Tool:
    if tool.type not in (None, "custom"):
        raise unusable(
            "tool", tool.type or "", origin, "Only a tool with its own input_schema can be shown to a model."
        )
    description = tool.description
    if tool.input_examples:
        description = f"{description or ''}\n\nExample inputs: {msgspec.json.encode(tool.input_examples).decode()}"
    return function_tool(tool.name, description, tool.input_schema)


def _reply(blocks: list[tuple[_Block, str]], origin: str, intake: Intake) -> Message:
    parts: list[str | Attachment] = []
    reasoning, calls, turn_id = "", [], None
    for block, at in blocks:
        if block.type == "thinking":
            reasoning += block.thinking or ""
            turn_id = (block.signature or "")[:64] or None
        elif block.type == "tool_use":
            arguments = msgspec.json.encode(block.input or {}).decode()
            calls.append(Call(block.id or "", need(block.name, at, "name"), arguments))
        else:
            parts += _parts(block, at, intake)
    return Message("assistant", tuple(parts), reasoning or None, tuple(calls), origin=origin, turn_id=turn_id)


def _with_results(role: Role, blocks: list[tuple[_Block, str]], origin: str, intake: Intake) -> Iterator[Message]:
    """Each result is a message of its own, in its place among the other blocks."""
    for are_results, run in groupby(blocks, lambda pair: pair[0].type == "tool_result"):
        if not are_results:
            yield Message(role, tuple(part for block, at in run for part in _parts(block, at, intake)), origin=origin)
            continue
        for block, at in run:
            has_failed = block.is_error or block.status == "failed"
            parts = _content(block.content, f"{at}.content", intake) or (("Error",) if has_failed else ())
            yield Message("tool", parts, call_id=block.tool_use_id or None, origin=at)


def _content(
    content: str | list[_Block] | dict[str, Any] | None, origin: str, intake: Intake
) -> tuple[str | Attachment, ...]:
    if isinstance(content, dict):
        raise InvalidRequest(f"{origin} must be a string or a list of blocks.", origin)
    if isinstance(content, list):
        return tuple(part for at, block in enumerate(content) for part in _parts(block, f"{origin}[{at}]", intake))
    return (content,) if content else ()


def _parts(block: _Block, origin: str, intake: Intake) -> tuple[str | Attachment, ...]:
    if block.type == "text":
        return (need(block.text, origin, "text"),)
    if block.type == "tool_reference":  # every tool is in the prompt already, deferred or not
        return (f"The tool {need(block.tool_name, origin, 'tool_name')} is available.\n",)
    if block.type not in ("image", "document"):
        raise unusable("block", block.type, origin, "The types here are text, image, document and tool_reference.")
    source = need(block.source if isinstance(block.source, _Source) else None, origin, "source")
    if block.type == "image":
        return (intake.attachment("image", source.data or source.url or "", origin, bare=source.type == "base64"),)
    if source.type not in ("text", "content"):
        raise UnsupportedContent("A document must be plain text or blocks. Send a PDF's pages as images.", origin)
    heading = "".join(f"{line}\n\n" for line in (block.title, block.context) if line)
    body = _content(source.data or source.content, f"{origin}.source.content", intake)
    return (heading, *body) if heading else body


def anthropic_error(error: BridgeError) -> dict[str, Any]:
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "api_error")
    return {"type": "error", "error": error_detail(error, kind, "prompt is too long", ":")}


class MessagesWriter:
    """A thinking block's signature is its turn's id. It tells the turn from its twins when it comes back."""

    def __init__(self, stops: Stops, *, hides_thinking: bool, include_turn: bool) -> None:
        self._stops = stops
        self._hides_thinking = hides_thinking
        self.includes_turn = include_turn
        self._turn_id = ""
        self._index = -1
        self._open: str | None = None
        """The type of the block that deltas go to."""

    def whole(self, prompt: Prompt, turns: Sequence[SampledReply]) -> Iterator[bytes]:
        (turn,) = turns
        reply, content = turn.message, list[dict[str, Any]]()
        if reply.reasoning_content:
            thinking = "" if self._hides_thinking else reply.reasoning_content
            content.append({"type": "thinking", "thinking": thinking, "signature": turn.id})
        if reply.content or not (content or reply.tool_calls):
            content.append({"type": "text", "text": reply.content})
        content += [_tool_use(call, Raw(str(call.function.arguments))) for call in reply.tool_calls or ()]
        usage = _usage(turn.usage.prompt_tokens, turn.usage.completion_tokens)
        yield to_json(_message(turn.id, prompt.model, content, usage) | self._stop(turn) | self._native(turn))

    def begin(self, prompt: Prompt, turn_ids: Sequence[str]) -> bytes:
        self._turn_id = turn_ids[0]
        return _event("message_start", message=_message(self._turn_id, prompt.model, [], _usage(prompt.num_tokens, 0)))

    def delta(self, index: int, delta: TurnDelta) -> bytes:
        events = b""
        if delta.reasoning_content:
            events += self._enter({"type": "thinking", "thinking": "", "signature": ""})
            if not self._hides_thinking:
                events += self._add(type="thinking_delta", thinking=delta.reasoning_content)
        if delta.content:
            events += self._enter({"type": "text", "text": ""}) + self._add(type="text_delta", text=delta.content)
        return events

    def end(self, turns: Sequence[SampledReply]) -> bytes:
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

    def _stop(self, turn: SampledReply) -> dict[str, Any]:
        if turn.finish_reason == "stop" and turn.stop_reason in self._stops:
            return {"stop_reason": "stop_sequence", "stop_sequence": turn.stop_reason}
        return {"stop_reason": _STOP_REASONS[turn.finish_reason], "stop_sequence": None}

    def _native(self, turn: SampledReply) -> dict[str, Raw]:
        return {"turn": WHOLE_TURN} if self.includes_turn else {}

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


def _message(turn_id: str, model: str, content: list[dict[str, Any]], usage: dict[str, int]) -> dict[str, Any]:
    head = {"id": turn_id, "type": "message", "role": "assistant", "model": model}
    return head | {"content": content, "stop_reason": None, "stop_sequence": None, "usage": usage}


def _event(name: str, **fields: object) -> bytes:
    return event({"type": name} | fields, name)


def _tool_use(call: ToolCall, arguments: object) -> dict[str, Any]:
    return {"type": "tool_use", "id": call.id, "name": call.function.name, "input": arguments}


def _usage(num_prompt: int, num_sampled: int) -> dict[str, int]:
    """Harnesses add the cache counts to `input_tokens`, which here is the whole prompt."""
    caches = {"cache_creation_input_tokens": 0, "cache_read_input_tokens": 0}
    return {"input_tokens": num_prompt, "output_tokens": num_sampled} | caches
