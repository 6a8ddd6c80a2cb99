"""Requests of OpenAI's Responses."""

from collections.abc import Iterator
from typing import Any, Literal

from msgspec import Raw, Struct

from turnbridge.api.dialects import openai
from turnbridge.api.dialects.dialect import NO_TOOLS, Dialect, Request, Tool, ToolChoice, Wishes, function_tool
from turnbridge.api.dialects.fields import Fields, Unsupported, need, read_fields, unsupported, unusable
from turnbridge.api.dialects.previous import INSTRUCTIONS
from turnbridge.api.dialects.responses_items import Item, flat_name, read_item, referred_to, split_item_id
from turnbridge.api.dialects.responses_reply import ResponsesReply
from turnbridge.bridge.shortcuts import Alias, Toolkit
from turnbridge.chat import Message
from turnbridge.limits import decode_json
from turnbridge.media.intake import Intake
from turnbridge.rollout import free_text
from turnbridge.wire.sampling import Positive

_IGNORED = openai.IGNORED | {
    "stream_options",
    "client_metadata",
    "storage_routing",
    "access_programs",
    "max_tool_calls",
}
"""`max_tool_calls` counts hosted tools only."""
_REFUSED = openai.REFUSED | {
    "background": Unsupported("a turn ends with its request", (False,)),
    "conversation": Unsupported("send previous_response_id or the whole input"),
    "prompt": Unsupported("there are no stored prompts"),
    "context_management": Unsupported("the service never edits a history"),
}
_ADDITIONAL_TOOLS = "additional_tools"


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
    format: openai.Format | None = None


class _Reasoning(Struct, frozen=True):
    effort: str | None = None


class ResponsesRequest(Request, frozen=True, kw_only=True):
    instructions: str = ""
    previous_response_id: str = ""
    max_output_tokens: Positive | None = None
    tool_choice: Literal["auto", "none", "required"] | _Choice = "auto"
    parallel_tool_calls: bool = True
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
        self.wishes = Wishes(
            system=Message("system", (sent.instructions,), origin=INSTRUCTIONS) if sent.instructions else None,
            previous=sent.previous_response_id or None,
            max_tokens=sent.max_output_tokens,
            choice=_choice(sent.tool_choice),
            parallel=sent.parallel_tool_calls,
            schema=sent.text.format.required_schema("text.format") if sent.text.format else None,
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
            name = flat_name(alias.namespace, tool.name)
            self.aliases[name] = alias
            parameters = free_text.PARAMETERS if alias.is_custom else tool.parameters
            yield function_tool(name, _description(tool, namespace), parameters)

    def messages(self, item: Raw, origin: str, intake: Intake) -> Iterator[Message]:
        sent = decode_json(item, Item, self.settings, origin)
        if sent.is_reference:
            kind, turn_id, number = split_item_id(need(sent.id, origin, "id"))
            (record,) = self.bridge.store.records(self.rollout.row, [self.rollout.tree.get(turn_id, origin)])
            yield referred_to(record.reply, kind, number, origin)
        elif sent.type != _ADDITIONAL_TOOLS:
            yield read_item(sent, origin, intake)

    def presenter(self, toolkit: Toolkit) -> ResponsesReply:
        sent = self.sent
        echo = {
            "model": self.model,
            "instructions": sent.instructions or None,
            "previous_response_id": sent.previous_response_id or None,
            "max_output_tokens": sent.max_output_tokens,
            "tools": sent.tools,
            "tool_choice": sent.tool_choice,
            "parallel_tool_calls": sent.parallel_tool_calls,
            "truncation": "disabled",
        }
        return ResponsesReply(echo, toolkit.aliases, include_turn=sent.include_turn)


def _choice(sent: Literal["auto", "none", "required"] | _Choice) -> ToolChoice:
    if isinstance(sent, str):
        return ToolChoice(sent)
    if sent.type == "allowed_tools":
        mode, chosen = need(sent.mode, "tool_choice", "mode"), need(sent.tools, "tool_choice", "tools")
    else:
        mode, chosen = "required", [sent]
    return ToolChoice(mode, [flat_name(tool.namespace, need(tool.name, "tool_choice", "name")) for tool in chosen])


def _description(tool: _Tool, namespace: _Tool | None) -> str | None:
    lines = [namespace.description if namespace else None, tool.description]
    if tool.format and tool.format.definition:
        lines.append(f"`{free_text.ARGUMENT}` must fit this {tool.format.syntax} grammar:\n{tool.format.definition}")
    return "\n\n".join(filter(None, lines)) or tool.description
