"""The one walk over a request's parts, for every model and dialect. It keeps their order and skips none."""

from collections.abc import Collection, Sequence
from contextlib import suppress

import msgspec

from turnbridge.chat import Attachment, Call, Message, Modality
from turnbridge.errors import InvalidRequest, TooLarge, UnsupportedContent
from turnbridge.limits import decode_json
from turnbridge.media.files import MediaFile, read_inline
from turnbridge.settings import Settings
from turnbridge.wire.messages import ChatMessage, InputAudio, MediaUrl, Part, ToolCall

_MODALITIES: dict[str, Modality] = {
    "image_url": "image",
    "audio_url": "audio",
    "input_audio": "audio",
    "video_url": "video",
}


class Intake:
    """Turns one request's messages into `Message`s, and collects their files by hash."""

    def __init__(self, modalities: Collection[Modality], settings: Settings) -> None:
        self.files: dict[str, MediaFile] = {}
        self._modalities = modalities
        self._settings = settings
        self._num_media = 0

    def check_count(self, num_messages: int, origin: str) -> None:
        limit = self._settings.max_messages
        if num_messages > limit:
            raise TooLarge(f"A request may hold {limit} messages (max_messages).", origin)

    def messages(self, sent: Sequence[ChatMessage]) -> list[Message]:
        self.check_count(len(sent), "messages")
        return [self.message(message, f"messages[{index}]") for index, message in enumerate(sent)]

    def message(self, sent: ChatMessage, origin: str) -> Message:
        _check_fields(sent, origin)
        parts: list[str | Attachment]
        if isinstance(sent.content, list):
            parts = [self.part(part, f"{origin}.content[{index}]") for index, part in enumerate(sent.content)]
        else:
            parts = [] if sent.content is None else [sent.content]
        if sent.refusal:
            parts.append(sent.refusal)
        calls = enumerate(sent.tool_calls or ())
        return Message(
            role="system" if sent.role == "developer" else sent.role,
            parts=tuple(parts),
            reasoning=sent.reasoning_content or sent.reasoning or None,
            calls=tuple(self.call(call, f"{origin}.tool_calls[{index}]") for index, call in calls),
            call_id=sent.tool_call_id or None,
            name=sent.name or None,
            origin=origin,
        )

    def part(self, sent: Part, origin: str) -> str | Attachment:
        if sent.type not in ("text", "refusal", *_MODALITIES):
            raise UnsupportedContent(
                f"A part of type {sent.type[:100]!r} cannot be used. The types are text, {', '.join(_MODALITIES)}.",
                origin,
            )
        value: str | MediaUrl | InputAudio | None = getattr(sent, sent.type)
        if value is None:
            raise InvalidRequest(f"A part of type {sent.type!r} needs the field {sent.type!r}.", origin)
        if isinstance(value, InputAudio):
            return self.attachment("audio", value.data, origin, bare=True)
        text = value if isinstance(value, str) else value.url
        return self.attachment(_MODALITIES[sent.type], text, origin) if sent.type in _MODALITIES else text

    def attachment(self, modality: Modality, text: str, origin: str, *, bare: bool = False) -> Attachment:
        if modality not in self._modalities:
            takes = " and ".join(["text", *sorted(self._modalities)])
            raise UnsupportedContent(f"This model takes no {modality}, only {takes}.", origin)
        self._num_media += 1
        if self._num_media > self._settings.max_media:
            raise TooLarge(f"A request may hold {self._settings.max_media} media items (max_media).", origin)
        file = read_inline(modality, text, self._settings, origin, bare=bare)
        self.files.setdefault(file.hash, file)
        return Attachment(modality, file.hash, origin)

    def call(self, sent: ToolCall, origin: str) -> Call:
        arguments = sent.function.arguments or "{}"
        if not isinstance(arguments, str):
            arguments = msgspec.json.encode(arguments).decode()
        elif arguments.count("[") + arguments.count("{") > self._settings.max_json_depth:
            with suppress(InvalidRequest):  # only the depth matters here: some templates take any text
                decode_json(arguments.encode(), object, self._settings, f"{origin}.function.arguments")
        return Call(sent.id or "", sent.function.name, arguments)


def _check_fields(sent: ChatMessage, origin: str) -> None:
    if sent.audio:
        raise UnsupportedContent("Speech output is not supported: vLLM returns text only.", f"{origin}.audio")
    if sent.function_call:
        raise UnsupportedContent("function_call is not supported: send tool_calls.", f"{origin}.function_call")
    if sent.role == "assistant":
        return
    for field in ("tool_calls", "reasoning_content", "reasoning"):
        if getattr(sent, field):
            raise InvalidRequest(f"Only an assistant message can have {field}.", f"{origin}.{field}")
    if sent.content is None and sent.role != "tool":
        raise InvalidRequest(f"A {sent.role} message needs content.", f"{origin}.content")
