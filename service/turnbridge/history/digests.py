"""Digests of messages, which agree exactly when a resent message counts as the same one.

They are stored with each turn, so a change to how they are made needs a new format version.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import msgspec
from blake3 import blake3

from turnbridge.chat import FREE_TEXT_PARAMETERS, Attachment, Call, Message, Setup, free_text_of
from turnbridge.rollout.tree import Branch, Digest

SplitReasoning = Callable[[str], tuple[str | None, str]]


def _whole_floats_as_ints(text: str) -> int | float:
    number = float(text)
    return int(number) if number.is_integer() else number


_decode_arguments = msgspec.json.Decoder(float_hook=_whole_floats_as_ints).decode
_encode_sorted = msgspec.json.Encoder(order="sorted").encode


def digest(value: object) -> bytes:
    """A hash of any JSON value, whatever the order of its keys."""
    return blake3(_encode_sorted(value)).digest(16)


def repeats(sent: Digest, stored: Digest) -> bool:
    """Reasoning may be left out, but not changed or added."""
    if sent.extra == stored.extra and sent.role == stored.role:
        for text, reasoning in sent.readings:
            for stored_text, stored_reasoning in stored.readings:
                if text == stored_text and reasoning in (None, stored_reasoning):
                    return True
    return False


def either(spellings: Sequence[Digest]) -> Digest:
    """A digest that any of these spellings of one reply repeats."""
    readings = dict.fromkeys(reading for each in spellings for reading in each.readings)
    return Digest(spellings[0].role, spellings[0].extra, tuple(readings))


def digest_setup(setup: Setup) -> Digest:
    return Digest("setup", digest(setup.tools), ((digest(setup.template_kwargs), None),))


def digest_messages(
    messages: Iterable[Message], calls: Sequence[Call], split: SplitReasoning, tools: Sequence[dict[str, Any]] = ()
) -> list[Digest]:
    """`calls` are those of the assistant message before `messages`. A result's id counts as its call's index."""
    digests = []
    for message in messages:
        media = [attachment.hash for attachment in message.attachments]
        if message.role == "assistant":
            calls = message.calls
            extra = digest([media, [(call.name, compared_arguments(call, tools)) for call in calls]])
            digests.append(Digest("assistant", extra, _readings(message, split)))
            continue
        answers = next((index for index, call in enumerate(calls) if call.id == message.call_id), None)
        parts = [None if isinstance(part, Attachment) else part for part in message.parts if part]
        digests.append(Digest(message.role, digest(media), ((digest([parts, message.name, answers]), None),)))
    return digests


def digest_tail(messages: Iterable[Message], branch: Branch, split: SplitReasoning) -> list[Digest]:
    """The digests of messages that follow this branch. At a root, the setup's comes first."""
    if branch.previous is None:
        return [digest_setup(branch.setup), *digest_messages(messages, (), split, branch.setup.tools)]
    return digest_messages(messages, branch.previous.reply.calls, split, branch.setup.tools)


def compared_arguments(call: Call, tools: Sequence[dict[str, Any]]) -> object:
    """Without those that repeat the tool's own default, which harnesses fill in before they resend a call."""
    try:
        arguments = _decode_arguments(call.arguments)
    except (ValueError, RecursionError):
        return call.arguments
    if not isinstance(arguments, dict):
        return arguments
    function: dict[str, Any] = next((tool["function"] for tool in tools if tool["function"]["name"] == call.name), {})
    if function.get("parameters") == FREE_TEXT_PARAMETERS:
        return free_text_of(call.arguments)  # the harness is given only this text, so it can resend no more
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
