"""Messages in OpenAI's chat form, from strings, paths, bytes and PIL images."""

import mimetypes
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, cast

import pybase64
from PIL import Image

from turnbridge.client.images import to_png
from turnbridge.errors import InvalidMedia
from turnbridge.wire.messages import AssistantMessage, ChatMessage, ToolCall

Json = dict[str, Any]
File = str | os.PathLike[str] | bytes | bytearray | memoryview
Content = File | Image.Image | Mapping[str, Any]
"""In a message, a string is always text, bytes are an image, and a path goes by its suffix."""
Message = Mapping[str, Any] | ChatMessage | AssistantMessage
Messages = str | Message | Iterable[Message]

_MEDIA = (os.PathLike, bytes, bytearray, memoryview, Image.Image)
_SUFFIXES = {
    "image": "avif dds jp2 pcx qoi tga webp",
    "audio": "ac3 amr caf flac m4a oga ogg w64 weba wma wv",
    "video": "3gp flv m2ts m4v mkv ogv wmv y4m",
}
"""Those that `mimetypes` knows only in some versions of Python, or from the system's own list."""


def data_url(data: bytes | bytearray | memoryview, mime: str) -> str:
    return f"data:{mime};base64,{pybase64.b64encode_as_string(data)}"


def _modality(path: Path) -> str:
    guess = (mimetypes.guess_type(f"file{path.suffix}")[0] or "").partition("/")[0]
    return next((name for name, suffixes in _SUFFIXES.items() if path.suffix[1:].lower() in suffixes.split()), guess)


def _media_part(modality: str, source: File) -> Json:
    """The service reads a file's type from its bytes, so the label need not be exact."""
    if isinstance(source, str) and source.startswith("data:"):
        url = source
    else:
        url = data_url(Path(source).read_bytes() if isinstance(source, str | os.PathLike) else source, f"{modality}/*")
    return {"type": f"{modality}_url", f"{modality}_url": {"url": url}}


def image_part(source: File | Image.Image) -> Json:
    """From a path, a data URL or a file's bytes, which go unchanged, or from a PIL image, which goes as PNG."""
    return _media_part("image", data_url(to_png(source), "image/png") if isinstance(source, Image.Image) else source)


def audio_part(source: File) -> Json:
    """From a path, a data URL or a file's bytes."""
    return _media_part("audio", source)


def video_part(source: File) -> Json:
    """From a path, a data URL or a file's bytes."""
    return _media_part("video", source)


def _part(content: Any) -> Any:
    if isinstance(content, str):
        return {"type": "text", "text": content}
    if isinstance(content, os.PathLike):
        modality = _modality(Path(content))
        if modality not in ("image", "audio", "video"):
            raise InvalidMedia(f"The suffix of {content} names no media: use image_part, audio_part or video_part.")
        return _media_part(modality, content)
    return image_part(content) if isinstance(content, _MEDIA) else content


def _content(parts: Iterable[Any]) -> str | list[Any]:
    match list(parts):
        case [str(text)]:
            return text
        case several:
            return [_part(part) for part in several]


def system(*content: Content) -> Json:
    return {"role": "system", "content": _content(content)}


def user(*content: Content) -> Json:
    return {"role": "user", "content": _content(content)}


def tool_result(call: ToolCall | str, *content: Content) -> Json:
    """The answer to a call, given as itself or by its id."""
    return {"role": "tool", "tool_call_id": call if isinstance(call, str) else call.id, "content": _content(content)}


def as_list(messages: Messages) -> list[Any]:
    """A string is one user message."""
    if isinstance(messages, str):
        return [user(messages)]
    is_one = isinstance(messages, Mapping) or hasattr(messages, "role")  # an SDK's message iterates over its fields
    return [messages] if is_one else list(cast(Iterable[Message], messages))


def _raw_content(message: Any) -> list[Any]:
    content = message.get("content") if isinstance(message, Mapping) else None
    return list(content) if isinstance(content, list | tuple) else [content] if isinstance(content, _MEDIA) else []


def needs_encoding(messages: list[Any]) -> bool:
    return any(isinstance(part, _MEDIA) for message in messages for part in _raw_content(message))


def encode(messages: list[Any]) -> list[Any]:
    """Makes parts of the strings and media that stand bare in a message's `content`."""
    return [
        {**message, "content": [_part(part) for part in parts]} if (parts := _raw_content(message)) else message
        for message in messages
    ]
