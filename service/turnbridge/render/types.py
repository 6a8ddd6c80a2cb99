"""What the renderer hands to the rest of the service."""

from msgspec import Struct

from turnbridge.chat import Attachment, Call, Message, Modality
from turnbridge.render.rewrites import Rewrites
from turnbridge.wire.tokens import ToolCallError


class Placeholder(Struct, frozen=True):
    """Exactly the logical tokens that vLLM replaces with one media item."""

    attachment: Attachment
    offset: int
    length: int
    shared_embed: int | None = None
    """The token that takes its embeddings, if that is another modality's. GLM's video frames take the image token."""


class Carry(Struct, frozen=True, omit_defaults=True):
    """What the renderer needs to know about a branch to continue it. Each turn stores one, of bounded size."""

    stop_token: int | None = None
    """The stop token that ended the reply, or None when the reply was cut."""
    media: dict[Modality, int] = {}
    """How many items the branch holds, for templates that number them."""
    switches: tuple[str, ...] = ()
    """The template's switches, such as `/no_think`, that the system prompt holds."""
    has_results: bool = False
    has_reasoning: bool = False
    """Whether a message before the reply holds reasoning."""
    open_reasoning: bool = False
    """Whether the reply was cut inside its reasoning, which the next tail must then close."""
    num_open: int = 0
    """For a reply that was cut: how many tokens it has, from the start of its text. A continuation reads them again."""
    began_in_reasoning: bool = False
    """For a reply that was cut: whether those tokens start inside reasoning."""


class Tail(Struct, frozen=True):
    """The logical tokens between the parent's last sampled token and the next one. Offsets count from its start."""

    token_ids: list[int]
    content: list[tuple[int, int]]
    """Ordered, disjoint `[start, end)` spans of message bodies. They cover every placeholder."""
    placeholders: list[Placeholder]
    """In prompt order."""
    carry: Carry = Carry()
    """The branch up to the end of this tail."""
    in_reasoning: bool = False
    """Whether the reply's text starts inside a reasoning block."""
    num_prefilled: int = 0
    """How many of the prompt's last tokens are the start of the reply."""
    rewrites: Rewrites | None = None


class Previous(Struct, frozen=True):
    """The turn that a tail follows."""

    reply: Message
    carry: Carry


class Reply(Struct, frozen=True):
    content: str
    reasoning: str | None
    calls: tuple[Call, ...]
    call_errors: tuple[ToolCallError, ...]
    carry: Carry
