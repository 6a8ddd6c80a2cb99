"""What is stored for a turn. Changing these types changes the store's format."""

import numpy as np
from msgspec import Struct

from turnbridge.chat import Message, Modality, Setup
from turnbridge.render.types import Carry
from turnbridge.wire.arrays import Ints
from turnbridge.wire.sampling import Sampling
from turnbridge.wire.tokens import FinishReason, Fork, LogprobsMode, ToolCallError, WeightVersion


def pack_ids(ids: list[int]) -> bytes:
    return np.array(ids, "<i4").tobytes()


def unpack_ids(data: bytes) -> Ints:
    return np.frombuffer(data, "<i4")


class PlacedMedia(Struct, frozen=True, gc=False):
    modality: Modality
    hash: str
    offset: int
    length: int
    embedded: bytes | None
    """One byte for each position, 1 where it takes a media embedding. None when all do."""


class RowLayout(Struct, frozen=True):
    """Describes a turn's packed routing rows, which are stored beside its record."""

    shape: tuple[int, int, int]
    dtype: str
    start: int


class TurnTokens(Struct, frozen=True):
    """A checked turn's own tokens: its tail, then `num_sampled` sampled ones. Positions count from the root."""

    start: int
    expanded: bytes
    logical: bytes | None
    """None when equal to `expanded`."""
    num_sampled: int
    content: list[tuple[int, int]]
    """Spans of message bodies in the tail."""
    logprobs: bytes
    """float64, for the sampled tokens."""
    media: list[PlacedMedia]
    rows: RowLayout | None
    sampling_mask: tuple[bytes, bytes] | None
    """Packed ids and counts."""
    weight_versions: list[WeightVersion]

    @property
    def end(self) -> int:
        return self.start + len(self.expanded) // 4

    @property
    def first_sampled(self) -> int:
        return self.end - self.num_sampled


class TurnRecord(Struct, frozen=True, kw_only=True):
    id: str
    parent: str | None
    created_at: float
    setup: Setup | None
    """Only a root has it."""
    messages: list[Message]
    reply: Message
    carry: Carry
    tokens: TurnTokens
    finish_reason: FinishReason
    stop_reason: int | str | None
    sampling: Sampling
    logprobs_mode: LogprobsMode
    num_cached: int | None
    fork: Fork | None
    call_errors: tuple[ToolCallError, ...]

    @property
    def temperature(self) -> float:
        """The temperature behind its logprobs."""
        return (self.sampling.temperature or 1.0) if self.logprobs_mode == "processed_logprobs" else 1.0
