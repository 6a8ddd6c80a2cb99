"""Reads what callers send: JSON within the limits, and messages with their parts in order and none skipped."""

import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import msgspec
from xxhash import xxh3_128_digest

from turnbridge.chat import MM_TOKEN_TYPES, Attachment, Call, Message, Modality
from turnbridge.errors import InvalidRequest, TooLarge, UnsupportedContent
from turnbridge.json_scan import SplitBody, check_breadth
from turnbridge.media import MediaFile, read_inline
from turnbridge.settings import Settings
from turnbridge.wire.messages import ChatMessage, InputAudio, MediaUrl, Part, ToolCall

T = TypeVar("T")

_STEP = 2**18
_PAIR_BYTES = 12
_PLACE = re.compile(r" - at (?:`key` in )?`\$\.?(.*)`$")
_FIELD = re.compile(r"(?:unknown|missing required) field `(.*?)`")
# An escaped backslash and a whole pair are matched only to step over them.
_SURROGATE = re.compile(
    rb"\\\\|\\u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|(?P<escaped>\\u[dD][89a-fA-F]\w\w)|(?P<raw>\xed[\xa0-\xbf][\x80-\xbf])"
)
_REPLACEMENTS = {"escaped": rb"\ufffd", "raw": "\ufffd".encode()}
_MODALITIES: dict[str, Modality] = {
    "image_url": "image",
    "audio_url": "audio",
    "input_audio": "audio",
    "video_url": "video",
}


def decode_json(
    data: bytes | msgspec.Raw, shape: type[T], settings: Settings, origin: str = "", num_counted: int = 0
) -> T:
    """`origin` is where `data` stands in its request, and `num_counted` are the values of a part left out of it.

    Values left as `Raw` are not checked for depth.
    """
    if isinstance(data, bytes):  # a `Raw` is a piece of a body that has been counted
        check_breadth(data, settings, num_counted)
    try:
        value = msgspec.json.decode(data, type=shape)
    except msgspec.ValidationError as error:
        raise invalid_request(str(error), origin) from error
    except (msgspec.DecodeError, UnicodeError) as error:
        if (mended := without_half_pairs(bytes(data))) != bytes(data):
            return decode_json(mended, shape, settings, origin)
        raise InvalidRequest(f"The body is not valid JSON: {error}", origin or None) from error
    except RecursionError as error:
        raise _too_deep(settings, origin) from error
    _check_depth(value, settings, origin)
    return value


def without_half_pairs(json: bytes) -> bytes:
    """Text cut inside an emoji ends in half a surrogate pair. It becomes U+FFFD, which has as many bytes."""
    mended, at = bytearray(json), 0
    while at < len(json):  # in steps, because a search keeps the GIL
        end = at + _STEP
        for found in _SURROGATE.finditer(json, at, end + _PAIR_BYTES):
            if found.start() >= at + _STEP:
                break
            end = max(end, found.end())
            if found.lastgroup:
                mended[found.start() : found.end()] = _REPLACEMENTS[found.lastgroup]
        at = end
    return bytes(mended)


def invalid_request(message: str, origin: str = "") -> InvalidRequest:
    """From a message of msgspec."""
    place, field = _PLACE.search(message), _FIELD.search(message)
    steps = (origin, place and place[1], field and field[1][:100])
    param = ".".join(step for step in steps if step).replace(".[", "[")
    problem = _PLACE.sub("", message)[:300]
    return InvalidRequest(f"{param}: {problem}" if param else problem, param or None)


def _too_deep(settings: Settings, origin: str) -> TooLarge:
    return TooLarge(f"JSON may nest {settings.max_json_depth} levels deep (max_json_depth).", origin or None)


def _check_depth(value: Any, settings: Settings, origin: str = "") -> None:
    level = [value]
    for _ in range(settings.max_json_depth + 1):
        containers = [item for item in level if isinstance(item, (dict, list, msgspec.Struct))]
        if not containers:
            return
        level = []
        for item in containers:
            if isinstance(item, msgspec.Struct):
                level += msgspec.structs.astuple(item)
            elif isinstance(item, dict):
                level += item.values()
            elif item and not isinstance(item[0], msgspec.Raw):
                level += item
    raise _too_deep(settings, origin)


class Intake:
    """Turns one request's messages into `Message`s, and collects their files by hash."""

    def __init__(
        self, modalities: Collection[Modality], settings: Settings, body: bytes = b"", no_media: str | None = None
    ) -> None:
        """`no_media` says why a model that takes media is served without."""
        self.files: dict[str, MediaFile] = {}
        self._modalities, self._no_media = modalities, no_media
        self._settings = settings
        self._split = body if isinstance(body, SplitBody) else SplitBody()
        self.num_media = 0
        self.known: Mapping[bytes, str] | None = None
        """Files that need not be read again, as `seen` has listed them. They are left out of `files`."""
        self.seen: dict[bytes, str] = {}
        """With `known`: each file's SHA-256, by a hash of the text that it came as."""
        self.media_size = 0
        self.cost = sum(map(len, self._split.media.values()))
        """The work of reading the media that was split off the body, in the units of `offload`."""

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
            raise UnsupportedContent(self._no_media or f"This model takes no {modality}, only {takes}.", origin)
        self.num_media += 1
        if self.num_media > self._settings.max_media:
            raise TooLarge(f"A request may hold {self._settings.max_media} media items (max_media).", origin)
        self.media_size += len(text)
        key = b"" if self.known is None else xxh3_128_digest(text.encode(), 2 * MM_TOKEN_TYPES[modality] + bare)
        if self.known and key in self.known:
            self.seen[key] = self.known[key]
            return Attachment(modality, self.known[key], origin)
        is_name = bool(self._split.media) and text in self._split.media  # a look-up would hash the whole text
        pieces = self._split.pieces(text, origin) if is_name else iter((text,))
        file = read_inline(modality, next(pieces), self._settings, origin, bare=bare, rest=pieces)
        self.files.setdefault(file.hash, file)
        self.seen[key] = file.hash
        return Attachment(modality, file.hash, origin)

    def call(self, sent: ToolCall, origin: str) -> Call:
        arguments = sent.function.arguments or "{}"
        if not isinstance(arguments, str):
            arguments = msgspec.json.encode(arguments).decode()
        elif "\\ud" in arguments or "\\uD" in arguments:
            arguments = without_half_pairs(arguments.encode()).decode()
        check_breadth(arguments.encode(), self._settings)  # a template decodes them
        if arguments.count("[") + arguments.count("{") > self._settings.max_json_depth:
            with suppress(InvalidRequest):  # only the depth matters here: some templates take any text
                decode_json(arguments.encode(), object, self._settings, f"{origin}.function.arguments")
        return Call(sent.id or "", sent.function.name, arguments)


def _check_fields(sent: ChatMessage, origin: str) -> None:
    if sent.audio:
        raise UnsupportedContent("The model does not hear its own speech: send the reply's text.", f"{origin}.audio")
    if sent.function_call:
        raise UnsupportedContent("function_call is not supported: send tool_calls.", f"{origin}.function_call")
    if sent.role == "assistant":
        return
    for field in ("tool_calls", "reasoning_content", "reasoning"):
        if getattr(sent, field):
            raise InvalidRequest(f"Only an assistant message can have {field}.", f"{origin}.{field}")
    if sent.content is None and sent.role != "tool":
        raise InvalidRequest(f"A {sent.role} message needs content.", f"{origin}.content")
