"""Turns and samples: what a trainer learns from."""

import math
import secrets
from typing import Any, Literal, Self

import numpy as np
import pybase64
from msgspec import Struct, structs

from turnbridge.chat import Modality
from turnbridge.wire.arrays import Bools, Bytes, Floats, Ints, to_json, to_msgpack
from turnbridge.wire.messages import AssistantMessage, ChatMessage
from turnbridge.wire.sampling import Sampling

_HOLE = secrets.token_bytes(18)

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
    """Expanded tokens: a turn's tail and completion, or a sample's whole branch."""
    renderer_token_ids: Ints | None
    """The same span with one placeholder for each media item. Null where it would equal `token_ids`."""
    sampled: Bools
    """True where the model sampled the token."""
    mask: Bools
    """The loss mask: `sampled`, less tokens that an earlier sample of the export has, and replies under a grammar."""
    is_content: Bools
    """True for message bodies and sampled tokens, false for the template's scaffolding."""
    logprobs: Floats
    """0.0 where nothing was sampled."""
    temperatures: Floats
    """The temperature behind each logprob: 1.0 for greedy, for raw logprobs, and where nothing was sampled."""
    mm_token_type_ids: Bytes | None
    """0 text, 1 image, 2 video, 3 audio, where a position takes a media embedding. Null without media."""
    media: list[MediaSpan]
    routed_experts: RoutedExperts | None
    """The last token has no row until the next turn, which starts one position early to supply it."""
    sampling_mask: SamplingMask | None
    weight_versions: list[WeightVersion]

    def json_around_routing(self) -> tuple[bytes, bytes]:
        """Routing is most of the bytes, so it is written apart: in base64, between these two."""
        head, _, rest = to_json(self._with_hole()).partition(pybase64.b64encode(_HOLE))
        return head, rest

    def to_json(self) -> bytes:
        head, rest = self.json_around_routing()
        return b"".join((head, pybase64.b64encode(self.routed_experts.data), rest)) if self.routed_experts else head

    def _with_hole(self) -> Self:
        rows = self.routed_experts
        return structs.replace(self, routed_experts=structs.replace(rows, data=_HOLE)) if rows else self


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
    """The position of its first token."""
    message: AssistantMessage
    finish_reason: FinishReason
    stop_reason: int | str | None
    sampling: Sampling
    """What the engine really used."""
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
    """The ids of its turns, from the root."""
    finish_reason: FinishReason
    """That of its last turn."""
    logprobs_mode: LogprobsMode
    mm_token_type_id_map: dict[int, int]
    """The ids that take media embeddings, with their value in `mm_token_type_ids`."""
    adapter: str | None
    group: str | None
    reward: float | None
    metadata: dict[str, Any]
    tools: list[dict[str, Any]] | None
    """With `messages=true`."""
    messages: list[ChatMessage] | None
    """With `messages=true`."""

    def msgpack_around_routing(self) -> tuple[bytes, bytes]:
        """The routing's raw bytes go between these two."""
        loose = {name: _packable(getattr(self, name)) for name in ("metadata", "tools", "mm_token_type_id_map")}
        packable = structs.replace(self._with_hole(), **loose)
        head, _, rest = to_msgpack(packable).partition(to_msgpack(_HOLE))
        if rows := self.routed_experts:
            head += b"\xc6" + (math.prod(rows.shape) * np.dtype(rows.dtype).itemsize).to_bytes(4)  # a bin 32 header
        return head, rest


def _packable(value: Any) -> Any:
    """Text for integers beyond 64 bits, which MessagePack lacks, and for keys, which `msgpack.unpackb` demands."""
    if isinstance(value, dict):
        return {str(key): _packable(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_packable(item) for item in value]
    return str(value) if isinstance(value, int) and not -(2**63) <= value < 2**64 else value


class Export(Struct, frozen=True, omit_defaults=True):
    samples: list[Sample]
    media: dict[str, str] | None = None
    """With `media=table`: each file's data URL by its hash. Messages then hold `sha256:HASH` in its place."""
