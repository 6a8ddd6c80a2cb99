"""What is stored for a turn. A new field needs a default, and any other change needs a new format version."""

import struct
from collections.abc import Sequence
from itertools import compress, count
from operator import ne
from typing import Any

import numpy as np
from msgspec import Struct, structs

from turnbridge.chat import Message, Modality, Setup, join_messages
from turnbridge.render.types import Carry
from turnbridge.wire.arrays import Ints
from turnbridge.wire.sampling import Sampling
from turnbridge.wire.speech import SpeechSummary
from turnbridge.wire.tokens import FinishReason, Fork, LogprobsMode, RoutedExperts, ToolCallError, WeightVersion


def pack_ids(ids: list[int]) -> bytes:
    return struct.pack(f"<{len(ids)}i", *ids)


def unpack_ids(data: bytes) -> Ints:
    return np.frombuffer(data, "<i4")


def common_length(left: Sequence[Any], right: Sequence[Any]) -> int:
    """How many items two sequences start with in common."""
    size = min(len(left), len(right))
    if isinstance(left, bytes) and isinstance(right, bytes):
        differs = np.frombuffer(left, np.uint8, size) != np.frombuffer(right, np.uint8, size)
        return int(differs.argmax()) if differs.any() else size
    return size if left[:size] == right[:size] else next(compress(count(), map(ne, left, right)))


class PlacedMedia(Struct, frozen=True, gc=False):
    modality: Modality
    hash: str
    offset: int
    length: int
    embedded: bytes | None
    """One byte for each position, 1 where it takes a media embedding. None when all do."""


def join_routing(pieces: Sequence[RoutedExperts]) -> RoutedExperts:
    """Consecutive rows as one block, in a dtype wide enough for all of them."""
    first = pieces[0]
    if len(pieces) == 1:
        return first
    dtype = np.result_type(*{piece.dtype for piece in pieces}).name
    shape = (sum(piece.shape[0] for piece in pieces), *first.shape[1:])
    data = b"".join(widened(piece, dtype) for piece in pieces)
    return RoutedExperts(data=data, shape=shape, dtype=dtype, start=first.start)


def widened(rows: RoutedExperts, dtype: str) -> bytes:
    return rows.data if rows.dtype == dtype else np.frombuffer(rows.data, rows.dtype).astype(dtype).tobytes()


def join_versions(spans: list[WeightVersion]) -> list[WeightVersion]:
    joined: list[WeightVersion] = []
    for span in spans:
        if joined and (joined[-1].version, joined[-1].end) == (span.version, span.start):
            joined[-1] = WeightVersion(span.version, joined[-1].start, span.end)
        elif span.start < span.end:
            joined.append(span)
    return joined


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
    rows: RoutedExperts | None
    """Its `data` is stored beside the record, and is empty unless the store was asked for it."""
    sampling_mask: tuple[bytes, bytes] | None
    """Packed ids and counts."""
    weight_versions: list[WeightVersion]
    top_logprobs: tuple[bytes, bytes] | None = None
    """Packed ids and float32 logprobs, with the same number for each sampled token."""

    @property
    def end(self) -> int:
        return self.start + len(self.expanded) // 4

    @property
    def first_sampled(self) -> int:
        return self.end - self.num_sampled


ARRAYS_MIME = "application/msgpack"


class StoredSpeech(Struct, frozen=True):
    """Its WAV and its arrays are media files, the second of type `ARRAYS_MIME`."""

    summary: SpeechSummary
    arrays_hash: str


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
    other_parents: tuple[str, ...] = ()
    is_restricted: bool = False
    """Whether a harness had tokens banned that the trainer did not ask to ban."""
    restarts: int = 0
    model: str | None = None
    adapter: str | None = None
    label: str | None = None
    prefill: Message | None = None
    """The assistant message so far, if `reply` only continues one."""
    whole: Message | None = None
    """The prefill and the reply, parsed as one. A tag or a call that the cut split is whole in it."""
    extends_reply: bool = False
    """Whether that message is the parent's cut reply. `messages` then holds only what the caller added to it."""
    speech: StoredSpeech | None = None

    def with_routing(self, data: bytes) -> "TurnRecord":
        rows = self.tokens.rows
        tokens = structs.replace(self.tokens, rows=rows and structs.replace(rows, data=data))
        return structs.replace(self, tokens=tokens)

    @property
    def file_hashes(self) -> list[str]:
        """The media files that its sample needs."""
        spoken = [self.speech.summary.hash, self.speech.arrays_hash] if self.speech else []
        return [item.hash for item in self.tokens.media] + spoken

    @property
    def is_constrained(self) -> bool:
        """Its logprobs are not the policy's own, so by default it is left out of the loss."""
        return self.is_restricted or self.sampling.structured_outputs is not None

    @property
    def whole_reply(self) -> Message:
        return self.whole or self.joined_reply

    @property
    def joined_reply(self) -> Message:
        """What a caller gets by putting the reply after its prefill."""
        if self.prefill is None:
            return self.reply
        whole = join_messages([self.prefill, self.reply])
        return whole if any(whole.attachments) else structs.replace(whole, parts=(whole.text,) if whole.text else ())

    @property
    def temperature(self) -> float:
        """The temperature behind its logprobs."""
        return (self.sampling.temperature or 1.0) if self.logprobs_mode == "processed_logprobs" else 1.0


def conversation(records: Sequence[TurnRecord]) -> list[Message]:
    """The messages of consecutive turns. A prefill and its continuations are one message."""
    messages: list[Message] = []
    for record in records:
        if record.extends_reply:
            del messages[-1:]
        else:
            messages += record.messages[:-1] if record.prefill else record.messages
        messages.append(record.whole_reply)
    return messages


class ModelIdentity(Struct, frozen=True):
    """Hashes of what must stay the same for a rollout's tokens to be continued. Other weights are no other model."""

    tokenizer: str
    template: str
    architecture: str | None = None
    media_types: dict[int, int] | None = None
    """Its `mm_token_type_id_map`. Format 1 kept neither this nor the architecture."""

    def differences(self, other: "ModelIdentity") -> list[str]:
        pairs = {
            name: (getattr(self, name), getattr(other, name)) for name in ("architecture", "tokenizer", "template")
        }
        return [name for name, (ours, theirs) in pairs.items() if ours and theirs and ours != theirs]
