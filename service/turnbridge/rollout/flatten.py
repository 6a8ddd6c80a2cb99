"""Stored turns as the flat arrays that a trainer reads. A turn on the wire is a branch of one."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from msgspec import Struct

from turnbridge.chat import MM_TOKEN_TYPES
from turnbridge.media.outgoing import assistant_message
from turnbridge.rollout.draft import join_versions
from turnbridge.rollout.exchange import Rows
from turnbridge.rollout.records import PlacedMedia, TurnRecord, unpack_ids
from turnbridge.rollout.routing import join_rows
from turnbridge.wire.arrays import Bytes
from turnbridge.wire.tokens import MediaSpan, PromptTokensDetails, RoutedExperts, SamplingMask, Turn, Usage


class StoredTurn(Struct, frozen=True):
    record: TurnRecord
    routing: bytes | memoryview | None = None
    """None leaves it out."""


def is_trainable(record: TurnRecord, train_constrained: bool | None) -> bool:
    return bool(train_constrained) or record.sampling.structured_outputs is None


def flatten(
    turns: Sequence[StoredTurn],
    trains: Callable[[TurnRecord], bool],
    url_of: Callable[[str], str | None] = lambda _: None,
) -> dict[str, Any]:
    """The fields of `wire.tokens.Tokens`, for consecutive turns of one branch."""
    spans = [turn.record.tokens for turn in turns]
    start, size = spans[0].start, spans[-1].end - spans[0].start
    sampled, mask, is_content = np.zeros((3, size), np.bool_)
    logprobs, temperatures = np.zeros(size), np.ones(size)
    for turn, span in zip(turns, spans, strict=True):
        reply = slice(span.first_sampled - start, span.end - start)
        sampled[reply] = is_content[reply] = True
        mask[reply] = trains(turn.record)
        logprobs[reply] = np.frombuffer(span.logprobs, "<f8")
        temperatures[reply] = turn.record.temperature
        for first, end in span.content:
            is_content[first - start : end - start] = True
    media = [item for span in spans for item in span.media]
    differs = any(span.logical for span in spans)
    return {
        "token_ids": unpack_ids(b"".join(span.expanded for span in spans)),
        "renderer_token_ids": unpack_ids(b"".join(span.logical or span.expanded for span in spans))
        if differs
        else None,
        "sampled": sampled,
        "mask": mask,
        "is_content": is_content,
        "logprobs": logprobs,
        "temperatures": temperatures,
        "mm_token_type_ids": _token_types(media, start, size) if media else None,
        "media": [media_span(item, url_of(item.hash)) for item in media],
        "routed_experts": _routed_experts(turns),
        "sampling_mask": _sampling_mask([span.sampling_mask for span in spans if span.sampling_mask]),
        "weight_versions": join_versions([version for span in spans for version in span.weight_versions]),
    }


def media_span(item: PlacedMedia, url: str | None = None) -> MediaSpan:
    return MediaSpan(item.modality, item.hash, item.offset, item.length, url)


def _token_types(media: list[PlacedMedia], start: int, size: int) -> Bytes:
    types = np.zeros(size, np.uint8)
    for item in media:
        embedded = np.frombuffer(item.embedded, np.uint8) if item.embedded else 1
        types[item.offset - start : item.offset - start + item.length] = embedded * MM_TOKEN_TYPES[item.modality]
    return types


def _routed_experts(turns: Sequence[StoredTurn]) -> RoutedExperts | None:
    layouts = ((turn.routing, turn.record.tokens.rows) for turn in turns)
    pieces = [Rows(data, rows.shape, rows.dtype, rows.start) for data, rows in layouts if rows and data is not None]
    if not pieces:
        return None
    joined = join_rows(pieces)
    data: Any = joined.data  # a view encodes like bytes, and saves a copy
    return RoutedExperts(data, joined.shape, joined.dtype, joined.start or 0)


def _sampling_mask(masks: list[tuple[bytes, bytes]]) -> SamplingMask | None:
    return SamplingMask(*(unpack_ids(b"".join(parts)) for parts in zip(*masks, strict=True))) if masks else None


def outline(record: TurnRecord) -> dict[str, Any]:
    """The fields that a `Turn` and a `TurnSummary` share, beside those of `Tokens`."""
    tokens = record.tokens
    cached = None if record.num_cached is None else PromptTokensDetails(record.num_cached)
    return {
        "id": record.id,
        "parent": record.parent,
        "start": tokens.start,
        "message": assistant_message(record.reply),
        "finish_reason": record.finish_reason,
        "stop_reason": record.stop_reason,
        "sampling": record.sampling,
        "usage": Usage(tokens.first_sampled, tokens.num_sampled, tokens.end, cached),
        "fork": record.fork,
        "tool_call_errors": list(record.call_errors),
    }


def wire_turn(turn: StoredTurn, train_constrained: bool | None) -> Turn:
    return Turn(**flatten([turn], lambda record: is_trainable(record, train_constrained)), **outline(turn.record))
