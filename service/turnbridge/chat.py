"""Messages in the one form that the service works with, whichever dialect they came in."""

from collections.abc import Iterator
from typing import Any, Literal

from msgspec import Struct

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
