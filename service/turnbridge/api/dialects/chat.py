"""Requests of OpenAI's Chat Completions."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from msgspec import Meta, Raw, Struct

from turnbridge.api.dialects import openai
from turnbridge.api.dialects.chat_reply import ChatReply
from turnbridge.api.dialects.dialect import Dialect, Request, Stop, Stops, Tool, ToolChoice, Wishes, without_nulls
from turnbridge.api.dialects.fields import Fields, Unsupported, need, read_fields, unsupported
from turnbridge.bridge.shortcuts import Toolkit
from turnbridge.chat import Message
from turnbridge.limits import decode_json
from turnbridge.media.intake import Intake
from turnbridge.wire.messages import ChatMessage
from turnbridge.wire.sampling import Int32, Positive, StructuredOutputs

_IGNORED = openai.IGNORED | {"prediction", "verbosity"}
_REFUSED = openai.REFUSED | {
    "audio": Unsupported("vLLM returns text only"),
    "modalities": Unsupported("vLLM returns text only", (["text"],)),
    "functions": Unsupported("send tools"),
    "function_call": Unsupported("send tool_choice"),
    "web_search_options": Unsupported("there are no hosted tools"),
    "add_generation_prompt": Unsupported("a reply is always a new assistant message", (True,)),
    "continue_final_message": Unsupported("a reply is always a new assistant message", (False,)),
}


class _Name(Struct, frozen=True):
    name: str


class _Named(Struct, frozen=True):
    function: _Name


class _Allowed(Struct, frozen=True):
    mode: Literal["auto", "required"]
    tools: list[_Named]


class _Choice(Struct, frozen=True):
    type: Literal["function", "allowed_tools"]
    function: _Name | None = None
    allowed_tools: _Allowed | None = None


class _StreamOptions(Struct, frozen=True):
    include_usage: bool | None = None


class ChatRequest(Request, frozen=True, kw_only=True):
    n: Annotated[int, Meta(ge=1, le=128)] = 1
    max_tokens: Positive | None = None
    max_completion_tokens: Positive | None = None
    stop: Stop | Stops = ()
    stop_token_ids: tuple[Int32, ...] = ()
    tool_choice: Literal["auto", "none", "required"] | _Choice = "auto"
    parallel_tool_calls: bool = True
    response_format: openai.Format | None = None
    structured_outputs: StructuredOutputs | None = None
    reasoning_effort: str | None = None
    logprobs: bool = False
    stream_options: _StreamOptions = _StreamOptions()


class Chat(Dialect):
    history_field = "messages"
    splits_replies = False
    effort_field = "reasoning_effort"
    sent: ChatRequest

    def read(self, fields: Fields) -> None:
        self.sent = sent = read_fields(fields, ChatRequest, _IGNORED, _REFUSED, self.settings)
        schema = sent.response_format.required_schema("response_format") if sent.response_format else None
        if schema and sent.structured_outputs:
            raise unsupported("structured_outputs", "it cannot go with response_format")
        self.wishes = Wishes(
            n=sent.n,
            max_tokens=min(filter(None, (sent.max_tokens, sent.max_completion_tokens)), default=None),
            stops=(sent.stop,) if isinstance(sent.stop, str) else sent.stop,
            stop_token_ids=sent.stop_token_ids,
            choice=_choice(sent.tool_choice),
            parallel=sent.parallel_tool_calls,
            schema=schema,
            grammar=sent.structured_outputs,
            effort=sent.reasoning_effort,
        )

    def tools(self, sent: Raw, origin: str) -> list[Tool]:
        return [_plain(tool) for tool in decode_json(sent, list[Tool], self.settings, origin)]

    def messages(self, item: Raw, origin: str, intake: Intake) -> Iterator[Message]:
        yield intake.message(decode_json(item, ChatMessage, self.settings, origin), origin)

    def presenter(self, toolkit: Toolkit) -> ChatReply:
        return ChatReply(
            self.model,
            self.bridge.renderer if self.sent.logprobs else None,
            include_usage=bool(self.sent.stream_options.include_usage),
            include_turn=self.sent.include_turn,
        )


def _choice(sent: Literal["auto", "none", "required"] | _Choice) -> ToolChoice:
    if isinstance(sent, str):
        return ToolChoice(sent)
    if sent.type == "function":
        return ToolChoice("required", [need(sent.function, "tool_choice", "function").name])
    allowed = need(sent.allowed_tools, "tool_choice", "allowed_tools")
    return ToolChoice(allowed.mode, [tool.function.name for tool in allowed.tools])


def _plain(fields: dict[str, Any], *, is_function: bool = False) -> dict[str, Any]:
    """Templates print a tool whole, so nulls and cache markers would reach the prompt."""
    plain = without_nulls(fields | {"cache_control": None})
    if not is_function and isinstance(function := plain.get("function"), dict):
        plain["function"] = _plain(function, is_function=True)
    return plain
