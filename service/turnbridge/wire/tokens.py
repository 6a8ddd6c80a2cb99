"""Turns and samples: what a trainer learns from."""

import math
import secrets
from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

import numpy as np
import pybase64
from msgspec import Struct, structs, to_builtins

from turnbridge.chat import Modality
from turnbridge.wire import doc
from turnbridge.wire.arrays import Bools, Bytes, FloatRows, Floats, IntRows, Ints, to_json, to_msgpack
from turnbridge.wire.messages import AssistantMessage, ChatMessage
from turnbridge.wire.sampling import Sampling
from turnbridge.wire.speech import Speech

_HOLE = secrets.token_bytes(18)
"""Stands in for the routing's bytes while the rest is encoded, and marks where they go."""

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
    "media_window",
]

RULED_OUT = -9999
"""In `top_logprobs`, the logprob of a token that could not be sampled."""


class MediaSpan(Struct, frozen=True, omit_defaults=True):
    """The expanded tokens of one media item. `hash` is the SHA-256 of the file, and `url` its data URL."""

    modality: Modality
    hash: str
    offset: int
    length: int
    url: str | None = None


class RoutedExperts(Struct, frozen=True, kw_only=True):
    """C-order rows `[rows, layers, top_k]`. Row 0 belongs to position `start`."""

    data: bytes = b""  # left empty inside the service wherever only the shape is needed
    shape: tuple[int, int, int]
    dtype: str
    start: int

    @property
    def num_bytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


class SamplingMask(Struct, frozen=True):
    """The ids that sampling kept, flat, and how many for each sampled token."""

    ids: Ints
    counts: Ints


class TopLogprobs(Struct, frozen=True):
    """One row for each sampled token, best first. A logprob of -9999 marks a token that sampling had ruled out."""

    ids: IntRows
    logprobs: FloatRows


class WeightVersion(Struct, frozen=True):
    version: str
    start: int
    end: int


def oldest_version(versions: Iterable[str]) -> int:
    """A name that is no whole number counts as 0, as does having none. vLLM calls its first weights `default`."""
    return min((int(name) if name.isdecimal() and len(name) <= 18 else 0 for name in versions), default=0)


class Tokens(Struct, frozen=True, kw_only=True):
    """The fields that a turn and a sample share. Positions count expanded tokens from the branch's start."""

    token_ids: Annotated[Ints, doc("Expanded tokens: a turn's tail and completion, or a sample's whole branch.")]
    renderer_token_ids: Annotated[
        Ints | None,
        doc("The same span with one placeholder for each media item. Null where it would equal `token_ids`."),
    ]
    sampled: Annotated[Bools, doc("True where the model sampled the token.")]
    mask: Annotated[Bools, doc("The loss mask: `sampled`, less constrained replies and tokens of another sample.")]
    is_content: Annotated[
        Bools, doc("True for message bodies and sampled tokens, false for the template's scaffolding.")
    ]
    logprobs: Annotated[Floats, doc("0.0 where nothing was sampled.")]
    temperatures: Annotated[
        Floats,
        doc("The temperature behind each logprob: 1.0 for greedy, for raw logprobs, and where nothing was sampled."),
    ]
    mm_token_type_ids: Annotated[
        Bytes | None,
        doc("0 text, 1 image, 2 video, 3 audio, where a position takes a media embedding. Null without media."),
    ]
    media: list[MediaSpan]
    routed_experts: Annotated[
        RoutedExperts | None,
        doc("The last token has no row until the next turn, which starts one position early to supply it."),
    ]
    sampling_mask: SamplingMask | None
    top_logprobs: TopLogprobs | None = None
    weight_versions: list[WeightVersion]

    def json_around_routing(self) -> tuple[bytes, bytes]:
        """The JSON before and after the routing's base64, which is most of the bytes and is encoded separately."""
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
    message: Annotated[int, doc("The first message that differs, counted from the start of the history.")]
    turn: Annotated[str | None, doc("The stored turn that it differs from.")]


class ToolCallError(Struct, frozen=True):
    kind: Literal["malformed", "unknown_tool"]
    detail: str


class Turn(Tokens, frozen=True, kw_only=True):
    id: str
    parent: str | None
    label: str | None = None
    other_parents: Annotated[list[str], doc("Stored turns that a resent history fitted as well as `parent`.")] = []
    start: Annotated[int, doc("The position of its first token.")]
    message: AssistantMessage
    finish_reason: FinishReason
    stop_reason: int | str | None
    sampling: Annotated[Sampling, doc("What the engine really used.")]
    constrained: Annotated[bool, doc("Whether a grammar or a harness's ban shaped the reply.")] = False
    restarts: Annotated[int, doc("How often an abort made the reply start again from its first token.")] = 0
    model: Annotated[str | None, doc("The engine's name for the model that sampled it.")] = None
    adapter: Annotated[str | None, doc("The LoRA that sampled it.")] = None
    usage: Usage
    fork: Fork | None
    tool_call_errors: list[ToolCallError]
    speech: Speech | None = None


class TurnDelta(Struct, frozen=True, omit_defaults=True):
    """A piece of a streamed reply. Joined, the pieces equal the turn's completion, reasoning and content."""

    token_ids: list[int]
    logprobs: list[float]
    reasoning_content: str
    content: str
    top_logprobs: TopLogprobs | None = None


class TurnSpan(Struct, frozen=True, kw_only=True):
    """One turn of a sample. Its tail is `start` to `first_sampled`, and its reply goes on to `end`, exclusive."""

    id: str
    start: int
    first_sampled: int
    end: int
    label: str | None
    reward: Annotated[float | None, doc("Its entry in the `turn_rewards` of `finish`.")]
    trained: Annotated[bool, doc("Whether its reply is in this sample's `mask`.")]
    finish_reason: FinishReason
    fork: Fork | None
    sampling: Sampling
    constrained: bool
    restarts: int
    model: str | None
    adapter: str | None
    tool_call_errors: list[ToolCallError]


class Sample(Tokens, frozen=True, kw_only=True):
    rollout: str
    index: Annotated[int, doc("Its place among its rollout's samples in this export, from 0.")] = 0
    num_samples: Annotated[int, doc("How many samples its rollout has in this export.")] = 1
    abandoned: Annotated[bool, doc("The harness threw its last reply away, and asked again with more.")] = False
    turns: Annotated[list[str], doc("The ids of its turns, from the root.")]
    turn_spans: list[TurnSpan] = []
    speech: Annotated[list[Speech], doc("That of each spoken turn, in order.")] = []
    finish_reason: Annotated[FinishReason, doc("That of its last turn.")]
    logprobs_mode: LogprobsMode
    mm_token_type_id_map: Annotated[
        dict[int, int], doc("The ids that take media embeddings, with their value in `mm_token_type_ids`.")
    ]
    models: Annotated[list[str], doc("The engine's names for the models that sampled it, in order of first use.")] = []
    adapter: Annotated[str | None, doc("The LoRA of its last turn.")]
    group: str | None
    reward: float | None
    metadata: dict[str, Any]
    tools: Annotated[list[dict[str, Any]] | None, doc("With `messages=true`.")]
    messages: Annotated[list[ChatMessage] | None, doc("With `messages=true`.")]

    def msgpack_around_routing(self) -> tuple[bytes, bytes]:
        """The routing's raw bytes go between these two."""
        loose = {name: _packable(getattr(self, name)) for name in ("metadata", "tools", "mm_token_type_id_map")}
        if any(span.sampling.structured_outputs for span in self.turn_spans):  # a schema can hold any integer
            loose["turn_spans"] = _packable(to_builtins(self.turn_spans))
        packable = structs.replace(self._with_hole(), **loose)
        head, _, rest = to_msgpack(packable).partition(to_msgpack(_HOLE))
        if rows := self.routed_experts:
            head += b"\xc6" + rows.num_bytes.to_bytes(4)  # a bin 32 header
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
    damaged_turns: Annotated[list[str], doc("Turns left out because their stored bytes are damaged.")] = []
    media: Annotated[dict[str, str] | None, doc("With `media=table`: each file's data URL by its hash.")] = None


class BulkExport(Struct, frozen=True):
    samples: Annotated[list[Sample | None], doc("Only MessagePack has nulls: last, one for each sample that was lost.")]
    damaged_turns: Annotated[list[str], doc("Turns left out because their stored bytes are damaged.")]
    damaged_rollouts: Annotated[list[str], doc("Rollouts that damage left with no sample, or with only some.")]
    deleted_rollouts: Annotated[list[str], doc("Deleted during the export. Some of their samples may be missing.")]
    media: Annotated[dict[str, str | None] | None, doc("With `media=table`. A file deleted meanwhile is null.")] = None
