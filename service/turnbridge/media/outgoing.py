"""Stored messages back in OpenAI's chat form."""

from collections.abc import Callable
from typing import Any

from turnbridge.chat import Attachment, Message
from turnbridge.wire.messages import AssistantMessage, ChatMessage, Function, MediaUrl, Part, ToolCall


def hash_url(media_hash: str) -> str:
    return f"sha256:{media_hash}"


def chat_message(message: Message, url_of: Callable[[str], str]) -> ChatMessage:
    content: str | list[Part] | None
    match message.parts:
        case ():
            content = None
        case (str(text),):
            content = text
        case parts:
            content = [_part(part, url_of) for part in parts]
    return ChatMessage(
        role=message.role,
        content=content,
        reasoning_content=message.reasoning,
        tool_calls=_tool_calls(message),
        tool_call_id=message.call_id,
        name=message.name,
    )


def assistant_message(reply: Message) -> AssistantMessage:
    content = reply.text or (None if reply.calls else "")
    return AssistantMessage("assistant", content, reply.reasoning, _tool_calls(reply))


def _part(part: str | Attachment, url_of: Callable[[str], str]) -> Part:
    if isinstance(part, str):
        return Part("text", text=part)
    kind = f"{part.modality}_url"
    field: dict[str, Any] = {kind: MediaUrl(url_of(part.hash))}
    return Part(kind, **field)


def _tool_calls(message: Message) -> list[ToolCall] | None:
    return [ToolCall(id=call.id, function=Function(call.name, call.arguments)) for call in message.calls] or None
