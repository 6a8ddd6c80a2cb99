"""What the core asks of an engine and what it gets back, whichever server and wire shape are behind it."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from turnbridge.chat import Attachment
from turnbridge.rollout.records import PlacedMedia
from turnbridge.wire.tokens import LogprobsMode, WeightVersion


class EngineFacts(Struct, frozen=True):
    """What the running engine was found to do."""

    model: str
    context_length: int
    logprobs_mode: LogprobsMode
    has_routing: bool
    has_sampling_mask: bool
    num_ranks: int


class Query(Struct, frozen=True):
    """One call to the generate route. The prompt is `history`, a run of JSON ids, and then `token_ids`."""

    history: bytes | memoryview
    token_ids: list[int]
    expected: bytes | memoryview
    """The run that the expanded prompt should start with."""
    old_media: Sequence[PlacedMedia]
    new_media: Sequence[Attachment]
    params: dict[str, Any]

    @property
    def media(self) -> list[PlacedMedia | Attachment]:
        return [*self.old_media, *self.new_media]


class Range(Struct, frozen=True, gc=False):
    offset: int
    length: int
    is_embed: list[bool] | bool | None = False
    """None means all positions. False stands for an engine that does not say."""


class Echo(Struct, frozen=True):
    """The expanded prompt as the engine reports it."""

    token_ids: list[int]
    after_expected: bool
    """True when the prompt began with the query's `expected` bytes, which `token_ids` then leaves out."""
    ranges: dict[str, list[Range]]


class Rows(Struct, frozen=True):
    data: bytes | memoryview
    shape: tuple[int, int, int]
    dtype: str
    start: int | None = None


class Chunk(Struct, frozen=True):
    """A piece of a streamed answer, or all of a whole one."""

    echo: Echo | None
    token_ids: list[int]
    logprobs: list[float]
    sampling_mask: list[list[int]] | None
    rows: Rows | None
    weight_versions: list[WeightVersion] | None
    """Counted from the answer's first token."""
    finish_reason: str | None
    stop_reason: int | str | None
    num_cached: int | None
