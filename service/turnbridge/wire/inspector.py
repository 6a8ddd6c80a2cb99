"""Replies of the routes that the Inspector reads."""

from msgspec import Struct

from turnbridge.chat import Modality, Role
from turnbridge.wire.arrays import Bools, Bytes, Floats, Ints
from turnbridge.wire.messages import ChatMessage
from turnbridge.wire.rollouts import RolloutOptions, RolloutSummary, TurnSummary
from turnbridge.wire.tokens import FinishReason, ForkReason, LogprobsMode


class TurnLine(Struct, frozen=True):
    """A turn in a few hundred bytes, whatever its size."""

    id: str
    parent: str | None
    role: Role
    """That of its last message."""
    prompt: str
    """The start of its last message's text."""
    reply: str
    """The start of the reply's tool names and text."""
    end: int
    """The length of its branch, in expanded tokens."""
    modalities: list[Modality]
    finish_reason: FinishReason
    fork: ForkReason | None
    num_call_errors: int
    delivered: bool


class Outline(Struct, frozen=True):
    rollout: RolloutSummary
    options: RolloutOptions
    versions: list[str]
    """The weight versions that sampled it, in order of first use."""
    turns: list[TurnLine]
    """Oldest first, so a parent stands before its children."""


class Difference(Struct, frozen=True):
    """The message at which a turn forked. Changed tools or template arguments are JSON text.

    A side is null where it has no such message.
    """

    stored: ChatMessage | str | None
    sent: ChatMessage | str | None


class TurnView(Struct, frozen=True):
    """One turn for people to read. The arrays are those of a `Turn`."""

    turn: TurnSummary
    difference: Difference | None
    seed: str | None
    """As text, since JavaScript rounds large integers."""
    logprobs_mode: LogprobsMode
    pieces: list[str]
    """The text of each token. A character that is split over several goes to the last of them."""
    token_ids: Ints
    mask: Bools
    is_content: Bools
    logprobs: Floats
    mm_token_type_ids: Bytes | None
