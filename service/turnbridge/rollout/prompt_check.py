"""Check that the engine's expanded prompt is the stored prefix, then the tail with each placeholder expanded."""

from bisect import bisect_right

import msgspec
from msgspec import Struct

from turnbridge.chat import MM_TOKEN_TYPES, Attachment
from turnbridge.errors import EngineError, PrefixMismatch
from turnbridge.rollout.exchange import Echo, Range
from turnbridge.rollout.plan import Plan
from turnbridge.rollout.records import PlacedMedia


class ExpandedTail(Struct, frozen=True):
    token_ids: list[int]
    content: list[tuple[int, int]]
    media: list[PlacedMedia]


def _mismatch(detail: str) -> PrefixMismatch:
    error = PrefixMismatch("vLLM prompt tokens do not exactly extend the stored rollout prefix")
    error.add_note(detail)
    return error


def check_prompt(plan: Plan, echo: Echo, resumed: list[int]) -> ExpandedTail:
    """`resumed` holds the tokens already sampled, which end the prompt of a resumed reply."""
    start, logical = plan.branch.num_tokens, plan.tail.token_ids
    rest = _after_prefix(plan, echo)
    expanded: list[int] = []
    media: list[PlacedMedia] = []
    ends, shifts = [0], [start]  # from each logical position in `ends` on, add the shift to get the expanded one
    for placeholder, span in zip(plan.tail.placeholders, _new_ranges(plan, echo), strict=True):
        expanded += logical[ends[-1] : placeholder.offset]
        inside = rest[len(expanded) : len(expanded) + span.length]
        if span.offset != start + len(expanded) or not 0 < span.length == len(inside):
            raise _mismatch(f"a media range is at {span.offset}, and its placeholder at {start + len(expanded)}")
        media.append(_place(plan, placeholder.attachment, span, inside))
        expanded += inside
        ends.append(placeholder.offset + placeholder.length)
        shifts.append(start + len(expanded) - ends[-1])
    expanded += logical[ends[-1] :]
    if rest != expanded + resumed:
        raise _mismatch(f"the tail differs at position {start + _first_difference(rest, expanded + resumed)}")

    def moved(position: int) -> int:
        return position + shifts[bisect_right(ends, position) - 1]

    return ExpandedTail(expanded, [(moved(first), moved(end)) for first, end in plan.tail.content], media)


def _after_prefix(plan: Plan, echo: Echo) -> list[int]:
    if echo.after_expected:
        return echo.token_ids
    stored = msgspec.json.decode(b"[%s]" % plan.branch.expanded[:-1])
    if echo.token_ids[: len(stored)] != stored:
        raise _mismatch(f"the stored prefix differs at position {_first_difference(echo.token_ids, stored)}")
    return echo.token_ids[len(stored) :]


def _first_difference(left: list[int], right: list[int]) -> int:
    differing = (index for index, (a, b) in enumerate(zip(left, right, strict=False)) if a != b)
    return next(differing, min(len(left), len(right)))


def _new_ranges(plan: Plan, echo: Echo) -> list[Range]:
    """The tail's ranges in prompt order, once the history's are found where they were."""
    old, new = plan.branch.media, plan.tail.placeholders
    num_ranges = sum(map(len, echo.ranges.values()))
    if num_ranges != len(old) + len(new):
        hint = "It must support content_parts, and run without use_audio_in_video."
        raise EngineError(f"The engine reported {num_ranges} media ranges for {len(old) + len(new)} items. {hint}")
    queues = {modality: iter(spans) for modality, spans in echo.ranges.items()}
    try:
        for item in old:
            span = next(queues[item.modality])
            if span.offset != item.offset or span.length != item.length:
                raise _mismatch(f"the {item.modality} at position {item.offset} has moved")
        return [next(queues[placeholder.attachment.modality]) for placeholder in new]
    except (KeyError, StopIteration):
        raise _mismatch("the media ranges are of other modalities than the items") from None


def _place(plan: Plan, attachment: Attachment, span: Range, inside: list[int]) -> PlacedMedia:
    kind = MM_TOKEN_TYPES[attachment.modality]
    pads = {token for token, token_kind in plan.model.type_of.items() if token_kind == kind}
    embedded = bytes(map(pads.__contains__, inside))
    claimed = b"\1" * len(inside) if span.is_embed is None else span.is_embed
    if 1 not in embedded or not (isinstance(claimed, bool) or bytes(claimed) == embedded):
        raise _mismatch(f"the range at position {span.offset} does not hold {attachment.modality} tokens")
    return PlacedMedia(
        attachment.modality, attachment.hash, span.offset, span.length, embedded if 0 in embedded else None
    )
