"""Messages in the one form that the service works with, whichever dialect they came in."""

import json
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from msgspec import Struct, structs

Modality = Literal["image", "video", "audio"]
Role = Literal["system", "user", "assistant", "tool"]

MM_TOKEN_TYPES: dict[Modality, int] = {"image": 1, "video": 2, "audio": 3}


class Attachment(Struct, frozen=True):
    """A media file in a message, named by the SHA-256 of its bytes."""

    modality: Modality
    hash: str
    origin: str = ""
    """Where it stood in its request, for an error's `param`."""


class Call(Struct, frozen=True):
    id: str
    """Empty when nobody has given the call one yet."""
    name: str
    arguments: str
    """JSON text."""


class Message(Struct, frozen=True, omit_defaults=True):
    role: Role
    parts: tuple[str | Attachment, ...] = ()
    """Text and media in the caller's order, one entry for each part that was sent."""
    reasoning: str | None = None
    calls: tuple[Call, ...] = ()
    call_id: str | None = None
    """The call that a tool result answers."""
    name: str | None = None
    origin: str = ""
    """Where it stood in its request, for an error's `param`."""
    turn_id: str | None = None
    """The turn that sampled a resent reply, where its signature or its item ids say so."""

    @property
    def text(self) -> str:
        return "".join(part for part in self.parts if isinstance(part, str))

    @property
    def attachments(self) -> Iterator[Attachment]:
        return (part for part in self.parts if isinstance(part, Attachment))


class Setup(Struct, frozen=True, omit_defaults=True):
    """What the template gets besides messages. It is fixed at a branch's root."""

    tools: list[dict[str, Any]] = []
    template_kwargs: dict[str, Any] = {}


def join_messages(messages: Sequence[Message]) -> Message:
    """One message with the text, reasoning and calls of several, as when a reply comes back as several items."""
    return structs.replace(
        messages[0],
        parts=tuple(part for message in messages for part in message.parts),
        reasoning="".join(message.reasoning or "" for message in messages) or None,
        calls=tuple(call for message in messages for call in message.calls),
        turn_id=next((message.turn_id for message in reversed(messages) if message.turn_id), None),
    )


# A chat template knows only functions, so a tool that takes free text is shown as a function with one argument.
FREE_TEXT_ARGUMENT = "input"
FREE_TEXT_PARAMETERS = {
    "type": "object",
    "properties": {FREE_TEXT_ARGUMENT: {"type": "string", "description": "The tool's whole input, as free text."}},
    "required": [FREE_TEXT_ARGUMENT],
}


def free_text_of(arguments: str) -> str:
    """The input of a call to such a tool. If the model wrote other arguments, the harness gets them as they are."""
    text = json.loads(arguments).get(FREE_TEXT_ARGUMENT)
    return text if isinstance(text, str) else arguments
