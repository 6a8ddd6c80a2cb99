"""Digests of messages that are equal exactly when a resent message counts as the same one."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

import msgspec
from blake3 import blake3
from msgspec import Struct

from turnbridge.chat import Attachment, Call, Message, Role, Setup
from turnbridge.rollout import free_text

SplitReasoning = Callable[[str], tuple[str | None, str]]


def _whole_floats_as_ints(text: str) -> int | float:
    number = float(text)
    return int(number) if number.is_integer() else number


_decode_arguments = msgspec.json.Decoder(float_hook=_whole_floats_as_ints).decode
_encode_sorted = msgspec.json.Encoder(order="sorted").encode


def digest(value: object) -> bytes:
    """Blind to the order of keys."""
    return blake3(_encode_sorted(value)).digest(16)


class Mark(Struct, frozen=True, array_like=True, gc=False):
    """Stored with each turn, so a change to how it is made changes the store's format."""

    role: Role | Literal["setup"]
    extra: bytes
    """The media of a message, the calls of a reply, or the tools of a setup."""
    readings: tuple[tuple[bytes, bytes | None], ...]
    """Its text and its reasoning. A reply with inline reasoning tags reads in two ways."""

    def has_text_of(self, stored: "Mark") -> bool:
        return any(text == other for text, _ in self.readings for other, _ in stored.readings)

    def repeats(self, stored: "Mark") -> bool:
        """Reasoning may be left out, but not changed or added."""
        return self == stored or (
            (self.role, self.extra) == (stored.role, stored.extra)
            and any(
                text == other_text and reasoning in (None, other_reasoning)
                for text, reasoning in self.readings
                for other_text, other_reasoning in stored.readings
            )
        )


def mark_setup(setup: Setup) -> Mark:
    return Mark("setup", digest(setup.tools), ((digest(setup.template_kwargs), None),))


def mark_messages(
    messages: Iterable[Message], calls: Sequence[Call], split: SplitReasoning, tools: Sequence[dict[str, Any]] = ()
) -> list[Mark]:
    """`calls` are those of the assistant message before `messages`. Ids count only by which call they name."""
    marks = []
    for message in messages:
        media = [attachment.hash for attachment in message.attachments]
        if message.role == "assistant":
            calls = message.calls
            extra = digest([media, [(call.name, _arguments(call, tools)) for call in calls]])
            marks.append(Mark("assistant", extra, _readings(message, split)))
            continue
        answers = next((index for index, call in enumerate(calls) if call.id == message.call_id), None)
        parts = [None if isinstance(part, Attachment) else part for part in message.parts if part]
        marks.append(Mark(message.role, digest(media), ((digest([parts, message.name, answers]), None),)))
    return marks


def _arguments(call: Call, tools: Sequence[dict[str, Any]]) -> object:
    """Without those that repeat the tool's own default, which harnesses fill in before they resend a call."""
    try:
        arguments = _decode_arguments(call.arguments)
    except (ValueError, RecursionError):
        return call.arguments
    if not isinstance(arguments, dict):
        return arguments
    function: dict[str, Any] = next((tool["function"] for tool in tools if tool["function"]["name"] == call.name), {})
    if function.get("parameters") == free_text.PARAMETERS:  # its harness has seen no more than this
        return free_text.text_of(call.arguments)
    schemas = (function.get("parameters") or {}).get("properties") or {}
    return {name: value for name, value in arguments.items() if not _is_default(value, schemas.get(name))}


def _is_default(value: object, schema: object) -> bool:
    """Compared as JSON, where `0` is not `false`."""
    if not isinstance(schema, dict) or "default" not in schema:
        return False
    return _encode_sorted(value) == _encode_sorted(_decode_arguments(_encode_sorted(schema["default"])))


def _readings(reply: Message, split: SplitReasoning) -> tuple[tuple[bytes, bytes | None], ...]:
    text, reasoning = reply.text, (reply.reasoning or "").strip()
    readings = {(text.strip(), reasoning): None}
    inline, rest = split(text)
    readings[rest.strip(), (inline or "").strip() or reasoning] = None
    return tuple((digest(content), digest(thought) if thought else None) for content, thought in readings)
