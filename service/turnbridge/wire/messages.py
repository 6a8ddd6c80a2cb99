"""Messages in OpenAI's chat form."""

from typing import Annotated, Any, Literal

from msgspec import Struct

from turnbridge.wire import doc


class MediaUrl(Struct, frozen=True):
    url: str


class InputAudio(Struct, frozen=True):
    data: str
    format: str | None = None


class Part(Struct, frozen=True, omit_defaults=True):
    """One piece of a message. `type` names the field that holds it."""

    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: MediaUrl | str | None = None
    audio_url: MediaUrl | str | None = None
    video_url: MediaUrl | str | None = None
    input_audio: InputAudio | None = None


class Function(Struct, frozen=True):
    name: str
    arguments: str | dict[str, Any] | None = None


class ToolCall(Struct, frozen=True, kw_only=True):
    id: str | None = None
    type: Literal["function"] | None = "function"
    function: Function


class ChatMessage(Struct, frozen=True, omit_defaults=True):
    """A message from a caller. Other keys, which SDKs add when they dump a reply, are ignored."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Part] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    refusal: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    name: str | None = None
    audio: Annotated[dict[str, Any] | None, doc("Names a spoken reply, on the chat route only.")] = None
    function_call: Annotated[dict[str, Any] | None, doc("Refused: send `tool_calls`.")] = None


class AssistantMessage(Struct, frozen=True, omit_defaults=True):
    """A reply. `content` is null only beside tool calls."""

    role: Literal["assistant"]
    content: str | None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] | None = None
