"""Requests of OpenAI's Responses. A reply comes back as several items: reasoning, a message, and each call."""

import re
from collections.abc import Iterator
from typing import Any, Literal

from msgspec import Raw, Struct, structs

from turnbridge.chat import FREE_TEXT_ARGUMENT, FREE_TEXT_PARAMETERS, Attachment, Message
from turnbridge.dialects.base import INSTRUCTIONS, NO_TOOLS, Dialect, RequestOptions, Tool, ToolChoice, function_tool
from turnbridge.dialects.fields import Alias, Fields, ToolSet, Unsupported, need, read_fields, unsupported, unusable
from turnbridge.dialects.openai_common import IGNORED, REFUSED, Format, OpenAIRequest
from turnbridge.dialects.openai_responses_reply import ResponsesWriter
from turnbridge.errors import TurnNotFound
from turnbridge.intake import Intake, decode_json
from turnbridge.wire.messages import Function, Part, ToolCall
from turnbridge.wire.sampling import Positive

_IGNORED = IGNORED | {"stream_options", "client_metadata", "storage_routing", "access_programs", "max_tool_calls"}
"""`max_tool_calls` counts hosted tools only."""
_REFUSED = REFUSED | {
    "top_logprobs": Unsupported("logprobs are not split by item, so set it on the rollout", (0,)),
    "background": Unsupported("a turn ends with its request", (False,)),
    "conversation": Unsupported("send previous_response_id or the whole input"),
    "enable_response_messages": Unsupported("send include_turn for the tokens", (False,)),
    "previous_input_messages": Unsupported("send previous_response_id or the whole input"),
    "prompt": Unsupported("there are no stored prompts"),
    "context_management": Unsupported("the service never edits a history"),
}
_ADDITIONAL_TOOLS = "additional_tools"
_ITEM_ID = re.compile(r"(rs|msg|fc)_(\w{1,64})_([0-9]{1,6})")
_PART_TYPES = {
    "input_text": "text",
    "output_text": "text",
    "text": "text",
    "refusal": "refusal",
    "input_image": "image_url",
    "input_audio": "audio_url",
    "input_video": "video_url",
}


class _Item(Struct, frozen=True):
    """`type` says which fields count."""

    type: str | None = None
    id: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[Part] | None = None
    summary: list[Part] | None = None
    call_id: str | None = None
    namespace: str | None = None
    name: str | None = None
    arguments: str | dict[str, Any] | None = None
    input: str | None = None
    output: str | list[Part] | None = None

    @property
    def is_reference(self) -> bool:
        return self.type == "item_reference" or (self.type is None and self.role is None and self.id is not None)


class _Grammar(Struct, frozen=True):
    syntax: str | None = None
    definition: str | None = None


class _Tool(Struct, frozen=True):
    type: str
    name: str = ""
    description: str | None = None
    parameters: dict[str, Any] | None = None
    format: _Grammar | None = None
    tools: "list[_Tool] | None" = None


class _AdditionalTools(Struct, frozen=True):
    type: str | None = None
    tools: Raw = NO_TOOLS


class _Choice(Struct, frozen=True, omit_defaults=True):
    type: Literal["function", "custom", "allowed_tools"]
    name: str | None = None
    namespace: str | None = None
    mode: Literal["auto", "required"] | None = None
    tools: "list[_Choice] | None" = None


class _Text(Struct, frozen=True):
    format: Format | None = None


class _Reasoning(Struct, frozen=True):
    effort: str | None = None


class ResponsesRequest(OpenAIRequest, frozen=True, kw_only=True):
    instructions: str = ""
    previous_response_id: str = ""
    max_output_tokens: Positive | None = None
    tool_choice: Literal["auto", "none", "required"] | _Choice = "auto"
    text: _Text = _Text()
    reasoning: _Reasoning = _Reasoning()
    include: tuple[str, ...] = ()
    truncation: Literal["auto", "disabled"] = "disabled"
    """Nothing is ever cut: a full context is an error under either."""


class Responses(Dialect):
    history_field = "input"
    splits_replies = True
    takes_text = True
    effort_field = "reasoning.effort"
    sent: ResponsesRequest

    def read(self, fields: Fields) -> None:
        self.sent = sent = read_fields(fields, ResponsesRequest, _IGNORED, _REFUSED, self.settings)
        if "message.output_text.logprobs" in sent.include:
            raise unsupported("include", "logprobs are not split by item, so send include_turn for them")
        self.options = RequestOptions(
            **sent.common_options(sent.text.format, "text.format"),
            system=Message("system", (sent.instructions,), origin=INSTRUCTIONS) if sent.instructions else None,
            previous=sent.previous_response_id or None,
            max_tokens=sent.max_output_tokens,
            choice=_choice(sent.tool_choice),
            effort=sent.reasoning.effort,
        )

    def tools_in(self, item: Raw, origin: str) -> Raw | None:
        sent = decode_json(item, _AdditionalTools, self.settings, origin)
        return sent.tools.copy() if sent.type == _ADDITIONAL_TOOLS else None

    def tools(self, sent: Raw, origin: str) -> list[Tool]:
        return list(self._functions(decode_json(sent, list[_Tool], self.settings, origin), origin, None))

    def _functions(self, tools: list[_Tool], origin: str, namespace: _Tool | None) -> Iterator[Tool]:
        for index, tool in enumerate(tools):
            if tool.type == "namespace" and namespace is None:
                yield from self._functions(tool.tools or [], f"{origin}[{index}].tools", tool)
                continue
            if tool.type not in ("function", "custom"):
                advice = "The types are function, custom and namespace: turn the harness's hosted tools off."
                raise unusable("tool", tool.type, f"{origin}[{index}]", advice)
            alias = Alias(namespace.name if namespace else None, tool.name, tool.type == "custom")
            name = _flat_name(alias.namespace, tool.name)
            self.aliases[name] = alias
            parameters = FREE_TEXT_PARAMETERS if alias.is_custom else tool.parameters
            yield function_tool(name, _description(tool, namespace), parameters)

    def messages(self, item: Raw, origin: str, intake: Intake) -> Iterator[Message]:
        sent = decode_json(item, _Item, self.settings, origin)
        found = _ITEM_ID.fullmatch(sent.id or "")
        if sent.is_reference:
            node = self.rollout.tree.get(found[2] if found else need(sent.id, origin, "id"), origin)
            kind, number = (found[1], int(found[3])) if found else ("", 0)
            message = _referred_to(self.rollout.read_records([node])[0].reply, kind, number, origin)
        elif sent.type == _ADDITIONAL_TOOLS:
            return
        else:
            message = _read_item(sent, origin, intake)
        yield structs.replace(message, turn_id=found[2]) if found else message

    def reply_writer(self, tools: ToolSet) -> ResponsesWriter:
        sent = self.sent
        echo = {
            "instructions": sent.instructions or None,
            "previous_response_id": sent.previous_response_id or None,
            "max_output_tokens": sent.max_output_tokens,
            "tools": sent.tools,
            "tool_choice": sent.tool_choice,
            "parallel_tool_calls": sent.parallel_tool_calls,
            "truncation": "disabled",
        }
        return ResponsesWriter(
            echo, tools.aliases, include_reasoning=sent.include_reasoning, include_turn=sent.include_turn
        )


def _choice(sent: Literal["auto", "none", "required"] | _Choice) -> ToolChoice:
    if isinstance(sent, str):
        return ToolChoice(sent)
    if sent.type == "allowed_tools":
        mode, chosen = need(sent.mode, "tool_choice", "mode"), need(sent.tools, "tool_choice", "tools")
    else:
        mode, chosen = "required", [sent]
    return ToolChoice(mode, [_flat_name(tool.namespace, need(tool.name, "tool_choice", "name")) for tool in chosen])


def _description(tool: _Tool, namespace: _Tool | None) -> str | None:
    lines = [namespace.description if namespace else None, tool.description]
    if tool.format and tool.format.definition:
        lines.append(f"`{FREE_TEXT_ARGUMENT}` must fit this {tool.format.syntax} grammar:\n{tool.format.definition}")
    return "\n\n".join(filter(None, lines)) or tool.description


def _flat_name(namespace: str | None, name: str) -> str:
    """`functions` is the namespace of tools that have none."""
    return f"{namespace}__{name}" if namespace and namespace != "functions" else name


def _referred_to(reply: Message, kind: str, number: int, origin: str) -> Message:
    """A stream can split text over several items. The first stands for all of it."""
    if kind == "rs":
        return Message("assistant", reasoning=None if number else reply.reasoning, origin=origin)
    if kind == "msg":
        return Message("assistant", () if number else reply.parts, origin=origin)
    if kind == "fc" and number < len(reply.calls):
        return Message("assistant", calls=(reply.calls[number],), origin=origin)
    raise TurnNotFound("The turn has no such item.", origin)


def _read_item(item: _Item, origin: str, intake: Intake) -> Message:
    match item.type:
        case "message" | None:
            role = need(item.role, origin, "role")
            content = item.content if role == "assistant" else need(item.content, origin, "content")
            parts = _parts(content, f"{origin}.content", intake)
            return Message("system" if role == "developer" else role, parts, origin=origin)
        case "reasoning":
            pieces = item.content or item.summary or ""
            text = pieces if isinstance(pieces, str) else "".join(piece.text or "" for piece in pieces)
            return Message("assistant", reasoning=text or None, origin=origin)
        case "function_call" | "custom_tool_call":
            arguments = item.arguments if item.type == "function_call" else {FREE_TEXT_ARGUMENT: item.input or ""}
            function = Function(_flat_name(item.namespace, need(item.name, origin, "name")), arguments)
            call = intake.call(ToolCall(id=item.call_id, function=function), origin)
            return Message("assistant", calls=(call,), origin=origin)
        case "function_call_output" | "custom_tool_call_output":
            parts = _parts(item.output, f"{origin}.output", intake)
            return Message("tool", parts, call_id=item.call_id or None, origin=origin)
    advice = "The types are message, reasoning, item_reference, additional_tools, and tool calls and their outputs."
    raise unusable("item", item.type, origin, advice)


def _parts(content: str | list[Part] | None, origin: str, intake: Intake) -> tuple[str | Attachment, ...]:
    if not isinstance(content, list):
        return (content,) if content else ()
    return tuple(_part(part, f"{origin}[{index}]", intake) for index, part in enumerate(content))


def _part(part: Part, origin: str, intake: Intake) -> str | Attachment:
    if part.type not in _PART_TYPES:
        raise unusable("part", part.type, origin, f"The types are {', '.join(_PART_TYPES)}.")
    field = part.type if part.type == "input_audio" and part.input_audio else _PART_TYPES[part.type]
    return intake.part(Part(field, **{field: need(getattr(part, field), origin, field)}), origin)
