"""Turn records in their public forms: a turn, a turn's summary, and the flat arrays of a sample."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
from msgspec import Struct, structs

from turnbridge.chat import MM_TOKEN_TYPES, Attachment, Message
from turnbridge.rollout.records import PlacedMedia, TurnRecord, TurnTokens, join_routing, join_versions, unpack_ids
from turnbridge.wire.arrays import Bytes, Floats, Ints
from turnbridge.wire.messages import AssistantMessage, ChatMessage, Function, MediaUrl, Part, ToolCall
from turnbridge.wire.rollouts import Omitted, RolloutOptions, TurnSummary
from turnbridge.wire.sampling import Sampling
from turnbridge.wire.speech import Speech
from turnbridge.wire.tokens import (
    RULED_OUT,
    FinishReason,
    MediaSpan,
    PromptTokensDetails,
    SamplingMask,
    TopLogprobs,
    Turn,
    TurnSpan,
    Usage,
    WeightVersion,
)


def is_trainable(record: TurnRecord, options: RolloutOptions) -> bool:
    return bool(options.train_constrained) or not record.is_constrained


def flatten(
    records: Sequence[TurnRecord], trains: Sequence[bool], url_of: Callable[[str], str] | None = None
) -> dict[str, Any]:
    """The fields of `Tokens` for consecutive turns of one branch. `trains` says which replies are in the loss."""
    spans = [record.tokens for record in records]
    start, size = spans[0].start, spans[-1].end - spans[0].start
    sampled, mask, is_content = np.zeros((3, size), np.bool_)
    logprobs, temperatures = np.zeros(size), np.ones(size)
    for record, span, is_trained in zip(records, spans, trains, strict=True):
        reply = slice(span.first_sampled - start, span.end - start)
        sampled[reply] = is_content[reply] = True
        mask[reply] = is_trained
        logprobs[reply] = np.frombuffer(span.logprobs, "<f8")
        temperatures[reply] = record.temperature
        for first, end in span.content:
            is_content[first - start : end - start] = True
    media = [item for span in spans for item in span.media]
    logical = [span.logical or span.expanded for span in spans] if any(span.logical for span in spans) else None
    rows = [span.rows for span in spans if span.rows]
    masks = [span.sampling_mask for span in spans if span.sampling_mask]
    kept = [unpack_ids(b"".join(parts)) for parts in zip(*masks, strict=True)]
    return {
        "token_ids": unpack_ids(b"".join(span.expanded for span in spans)),
        "renderer_token_ids": logical and unpack_ids(b"".join(logical)),
        "sampled": sampled,
        "mask": mask,
        "is_content": is_content,
        "logprobs": logprobs,
        "temperatures": temperatures,
        "mm_token_type_ids": _token_types(media, start, size) if media else None,
        "media": [_media_span(item, url_of(item.hash) if url_of else None) for item in media],
        "routed_experts": join_routing(rows) if rows else None,
        "sampling_mask": SamplingMask(*kept) if kept else None,
        "top_logprobs": _top_logprobs(spans) if any(span.top_logprobs for span in spans) else None,
        "weight_versions": join_versions([version for span in spans for version in span.weight_versions]),
    }


def _top_logprobs(spans: Sequence[TurnTokens]) -> TopLogprobs:
    """A turn that kept fewer than another is filled up with the id -1."""
    widths = [len(span.top_logprobs[0]) // 4 // span.num_sampled if span.top_logprobs else 0 for span in spans]
    shape, at = (sum(span.num_sampled for span in spans), max(widths)), 0
    ids, logprobs = np.full(shape, -1, np.int32), np.full(shape, RULED_OUT, np.float32)
    for span, width in zip(spans, widths, strict=True):
        for rows, data in zip((ids, logprobs), span.top_logprobs or (), strict=False):
            rows[at : at + span.num_sampled, :width] = np.frombuffer(data, rows.dtype).reshape(-1, width)
        at += span.num_sampled
    return TopLogprobs(ids, logprobs)


def _media_span(item: PlacedMedia, url: str | None = None) -> MediaSpan:
    return MediaSpan(item.modality, item.hash, item.offset, item.length, url)


def _token_types(media: list[PlacedMedia], start: int, size: int) -> Bytes:
    types = np.zeros(size, np.uint8)
    for item in media:
        embedded = np.frombuffer(item.embedded, np.uint8) if item.embedded else 1
        types[item.offset - start : item.offset - start + item.length] = embedded * MM_TOKEN_TYPES[item.modality]
    return types


def wire_turn(record: TurnRecord, options: RolloutOptions, speech: Speech | None = None) -> Turn:
    return Turn(**flatten([record], [is_trainable(record, options)]), **_details(record), speech=speech)


class SampledReply(Struct, frozen=True, kw_only=True):
    """The fields of a `Turn` that the dialects' replies are made from. Its arrays cover only the sampled tokens."""

    id: str
    message: AssistantMessage
    finish_reason: FinishReason
    stop_reason: int | str | None
    sampling: Sampling
    usage: Usage
    token_ids: Ints
    logprobs: Floats
    top_logprobs: TopLogprobs | None
    weight_versions: list[WeightVersion]
    speech: Speech | None


def sampled_reply(record: TurnRecord, speech: Speech | None) -> SampledReply:
    tokens = record.tokens
    return SampledReply(
        **_reply_fields(record),
        token_ids=unpack_ids(tokens.expanded)[-tokens.num_sampled :],
        logprobs=np.frombuffer(tokens.logprobs, "<f8"),
        top_logprobs=_top_logprobs([tokens]) if tokens.top_logprobs else None,
        weight_versions=tokens.weight_versions,
        speech=speech,
    )


def without(record: TurnRecord, omitted: Collection[Omitted]) -> TurnRecord:
    """The routing goes in either case, since its rows start in the tail."""
    tokens = structs.replace(record.tokens, rows=None)
    if "tail" in omitted:
        sampled = tokens.expanded[-4 * tokens.num_sampled :]
        tokens = structs.replace(
            tokens, start=tokens.first_sampled, expanded=sampled, logical=None, content=[], media=[]
        )
    return structs.replace(record, tokens=tokens)


def turn_summary(record: TurnRecord, reward: float | None = None, *, delivered: bool) -> TurnSummary:
    return TurnSummary(
        **_details(record),
        reward=reward,
        created_at=record.created_at,
        messages=[chat_message(message) for message in record.messages],
        media=[_media_span(item) for item in record.tokens.media],
        weight_versions=record.tokens.weight_versions,
        speech=record.speech.summary if record.speech else None,
        delivered=delivered,
    )


def turn_span(record: TurnRecord, reward: float | None, *, is_trained: bool) -> TurnSpan:
    return TurnSpan(
        id=record.id,
        start=record.tokens.start,
        first_sampled=record.tokens.first_sampled,
        end=record.tokens.end,
        label=record.label,
        reward=reward,
        trained=is_trained,
        finish_reason=record.finish_reason,
        fork=record.fork,
        sampling=record.sampling,
        constrained=record.is_constrained,
        restarts=record.restarts,
        model=record.model,
        adapter=record.adapter,
        tool_call_errors=list(record.call_errors),
    )


def _reply_fields(record: TurnRecord) -> dict[str, Any]:
    tokens, reply = record.tokens, record.reply
    cached = None if record.num_cached is None else PromptTokensDetails(record.num_cached)
    content = reply.text or (None if reply.calls else "")
    return {
        "id": record.id,
        "message": AssistantMessage("assistant", content, reply.reasoning, _tool_calls(reply)),
        "finish_reason": record.finish_reason,
        "stop_reason": record.stop_reason,
        "sampling": record.sampling,
        "usage": Usage(tokens.first_sampled, tokens.num_sampled, tokens.end, cached),
    }


def _details(record: TurnRecord) -> dict[str, Any]:
    """The fields that a turn and its summary share."""
    return _reply_fields(record) | {
        "parent": record.parent,
        "label": record.label,
        "other_parents": list(record.other_parents),
        "start": record.tokens.start,
        "constrained": record.is_constrained,
        "restarts": record.restarts,
        "model": record.model,
        "adapter": record.adapter,
        "fork": record.fork,
        "tool_call_errors": list(record.call_errors),
    }


def chat_message(message: Message, url_of: Callable[[str], str] | None = None) -> ChatMessage:
    """In OpenAI's chat form. Without `url_of`, each file is named `sha256:HASH`."""
    content: str | list[Part] | None
    match message.parts:
        case ():
            content = None
        case (str(text),):
            content = text
        case parts:
            content = [_part(part, url_of or "sha256:{}".format) for part in parts]
    return ChatMessage(
        role=message.role,
        content=content,
        reasoning_content=message.reasoning,
        tool_calls=_tool_calls(message),
        tool_call_id=message.call_id,
        name=message.name,
    )


def _part(part: str | Attachment, url_of: Callable[[str], str]) -> Part:
    if isinstance(part, str):
        return Part("text", text=part)
    kind = f"{part.modality}_url"
    field: dict[str, Any] = {kind: MediaUrl(url_of(part.hash))}
    return Part(kind, **field)


def _tool_calls(message: Message) -> list[ToolCall] | None:
    return [ToolCall(id=call.id, function=Function(call.name, call.arguments)) for call in message.calls] or None
