"""Turns and samples: what a trainer learns from."""

from typing import Any, Literal

import pybase64
from msgspec import Raw, Struct, structs

from turnbridge.chat import Modality
from turnbridge.wire.arrays import Bools, Bytes, Floats, Ints, to_json
from turnbridge.wire.messages import AssistantMessage, ChatMessage
from turnbridge.wire.sampling import Sampling

FinishReason = Literal["stop", "length", "tool_calls"]
LogprobsMode = Literal["processed_logprobs", "raw_logprobs"]
ForkReason = Literal[
    "tools_changed",
    "template_kwargs_changed",
    "system_changed",
    "message_changed",
    "media_changed",
    "reply_changed",
    "reasoning_changed",
    "tool_call_changed",
    "reply_inserted",
    "reasoning_dropped",
]


class MediaSpan(Struct, frozen=True, omit_defaults=True):
    """The expanded tokens of one media item. `hash` is the SHA-256 of the file, and `url` its data URL."""

    modality: Modality
    hash: str
    offset: int
    length: int
    url: str | None = None


class RoutedExperts(Struct, frozen=True):
    """C-order rows `[rows, layers, top_k]`. Row 0 belongs to position `start`."""

    data: bytes
    shape: tuple[int, int, int]
    dtype: str
    start: int


class SamplingMask(Struct, frozen=True):
    """The ids that sampling kept, flat, and how many for each sampled token."""

    ids: Ints
    counts: Ints


class WeightVersion(Struct, frozen=True):
    version: str
    start: int
    end: int


class Tokens(Struct, frozen=True, kw_only=True):
    """The fields that a turn and a sample share. Positions count expanded tokens from the branch's start."""

    token_ids: Ints
    renderer_token_ids: Ints | None
    sampled: Bools
    mask: Bools
    is_content: Bools
    logprobs: Floats
    temperatures: Floats
    mm_token_type_ids: Bytes | None
    media: list[MediaSpan]
    routed_experts: RoutedExperts | None
    sampling_mask: SamplingMask | None
    weight_versions: list[WeightVersion]

    def to_json(self) -> bytes:
        if self.routed_experts is None:
            return to_json(self)
        # Routing is most of the bytes, and pybase64 encodes it many times faster than msgspec.
        data = Raw(b'"%s"' % pybase64.b64encode(self.routed_experts.data))
        return to_json(structs.replace(self, routed_experts=structs.replace(self.routed_experts, data=data)))


class PromptTokensDetails(Struct, frozen=True):
    cached_tokens: int


class Usage(Struct, frozen=True, omit_defaults=True):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails | None = None


class Fork(Struct, frozen=True):
    """Why a turn does not go on from the turn that its history came closest to."""

    reason: ForkReason
    message: int
    """The first message that differs, counted from the start of the history."""
    turn: str | None
    """The stored turn that it differs from."""


class ToolCallError(Struct, frozen=True):
    kind: Literal["malformed", "unknown_tool"]
    detail: str


class Turn(Tokens, frozen=True, kw_only=True):
    id: str
    parent: str | None
    start: int
    message: AssistantMessage
    finish_reason: FinishReason
    stop_reason: int | str | None
    sampling: Sampling
    usage: Usage
    fork: Fork | None
    tool_call_errors: list[ToolCallError]


class TurnDelta(Struct, frozen=True):
    """A piece of a streamed reply. Joined, the pieces equal the turn's completion, reasoning and content."""

    token_ids: list[int]
    logprobs: list[float]
    reasoning_content: str
    content: str


class Sample(Tokens, frozen=True, kw_only=True):
    rollout: str
    turns: list[str]
    logprobs_mode: LogprobsMode
    mm_token_type_id_map: dict[int, int]
    adapter: str | None
    group: str | None
    reward: float | None
    metadata: dict[str, Any]
    tools: list[dict[str, Any]] | None
    """With `messages=true`."""
    messages: list[ChatMessage] | None
    """With `messages=true`."""


class Export(Struct, frozen=True, omit_defaults=True):
    samples: list[Sample]
    media: dict[str, str] | None = None
    """With `media=table`: each file's data URL by its hash. Messages then hold `sha256:HASH` in its place."""
