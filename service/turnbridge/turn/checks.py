"""What must be true of an engine call before any of its tokens is shown or stored."""

from array import array
from bisect import bisect_right

from msgspec import Struct

from turnbridge.chat import MM_TOKEN_TYPES
from turnbridge.engine.protocol import MAX_LOGPROB, NO_SPEECH, Chunk, EchoedPrompt, GenerateRequest, MediaRange
from turnbridge.engine.shield import without_overlaps
from turnbridge.errors import EngineError, EngineGlitch, PrefixMismatch
from turnbridge.render.types import Placeholder
from turnbridge.rollout.records import PlacedMedia, common_length
from turnbridge.rollout.tree import unpack_json_run
from turnbridge.turn.plan import Plan
from turnbridge.wire.tokens import RoutedExperts, TopLogprobs, TurnDelta, WeightVersion


class ExpandedTail(Struct, frozen=True):
    token_ids: list[int]
    content: list[tuple[int, int]]
    media: list[PlacedMedia]


class Generation:
    """The chunks of one engine call, each checked as it is added. `resumed` holds what earlier calls sampled."""

    def __init__(self, plan: Plan, request: GenerateRequest, resumed: list[int]) -> None:
        self.request = request
        self.tail: ExpandedTail | None = None
        self.token_ids, self.logprobs = array("i"), array("d")  # lists would take six times the memory
        self.sampling_mask: list[list[int]] = []
        self.top_logprobs: list[TopLogprobs] = []
        self.rows: list[RoutedExperts] = []
        self.weight_versions: list[WeightVersion] = []
        self.finish_reason: str | None = None
        self.stop_reason: int | str | None = None
        self.num_cached: int | None = None
        self.speech = NO_SPEECH
        self._plan = plan
        self._resumed = resumed

    def add(self, chunk: Chunk) -> None:
        """When this returns, the chunk's tokens may be shown to the caller."""
        if chunk.token_ids:
            self._check_tokens(chunk)
        if chunk.prompt and (chunk.token_ids or chunk.finish_reason != "abort"):
            self.tail = check_prompt(self._plan, chunk.prompt, self._resumed)
        if chunk.token_ids and self.tail is None:
            raise EngineError("The engine did not return prompt_token_ids, so its prompt cannot be checked.")
        self.token_ids.fromlist(chunk.token_ids)
        self.logprobs.fromlist(chunk.logprobs)
        self.sampling_mask += chunk.sampling_mask or ()
        if chunk.top_logprobs:
            self.top_logprobs.append(chunk.top_logprobs)
        if chunk.rows:
            self.rows.append(chunk.rows)
        self.weight_versions = chunk.weight_versions or self.weight_versions
        if chunk.finish_reason:
            self.finish_reason, self.stop_reason, self.speech = chunk.finish_reason, chunk.stop_reason, chunk.speech
        if chunk.num_cached is not None:
            self.num_cached = chunk.num_cached

    @property
    def goes_on(self) -> bool:
        """Whether its last token so far cannot be what ends the reply."""
        stop_ids = self.request.sampling.stop_token_ids or ()
        return not self.finish_reason and self.token_ids[-1] not in (*stop_ids, *self._plan.special.stop_ids)

    def as_delta(self) -> TurnDelta:
        """Of a generation that has one token."""
        return TurnDelta(self.token_ids.tolist(), self.logprobs.tolist(), "", "", *self.top_logprobs)

    def _check_tokens(self, chunk: Chunk) -> None:
        ids, logprobs, kept = chunk.token_ids, chunk.logprobs, chunk.sampling_mask
        if self.finish_reason or len(self.token_ids) + len(ids) > (self.request.sampling.max_tokens or 0):
            raise EngineError("The engine sent more tokens than were asked for.")
        if max(logprobs) > MAX_LOGPROB:
            raise EngineError("The engine sent a logprob above 0. Is its --logprobs-mode one that returns logits?")
        if not self._plan.special.placeholder_ids.isdisjoint(ids):
            raise EngineGlitch("The model sampled a media placeholder, which would take a later turn's media.")
        if kept is not None and (len(kept) != len(ids) or not all(map(list.__contains__, kept, ids))):
            raise EngineError("The engine's sampling masks do not fit the sampled tokens.")

    def check_whole(self) -> None:
        if self.finish_reason not in ("stop", "length", "abort"):
            raise EngineGlitch(f"The engine ended a reply with finish_reason {self.finish_reason!r:.100}.")
        if self.tail is None or not self.token_ids:
            if self.finish_reason != "abort":
                raise EngineError("The engine ended a reply that has no tokens.")
            return
        self._check_sampling_mask()
        self._check_rows(self._plan.branch.num_tokens + len(self.tail.token_ids) + len(self._resumed))
        spans = self.weight_versions
        joins = [0, *(span.end for span in spans)] == [*(span.start for span in spans), len(self.token_ids)]
        if spans and not (joins and all(span.start <= span.end for span in spans)):
            raise EngineError("The engine's weight versions do not cover the sampled tokens.")

    def _check_sampling_mask(self) -> None:
        plan, present = self._plan, bool(self.sampling_mask)
        if (present or plan.engine.has_sampling_mask) and len(self.sampling_mask) != len(self.token_ids):
            raise EngineError("The engine's sampling masks do not fit the sampled tokens.")
        if plan.branch.has_sampling_mask not in (None, present):
            raise EngineError("The engine's --return-sampling-mask has changed since this branch began.")

    def _check_rows(self, num_prompt: int) -> None:
        first_row = self.request.first_row or 0
        if not (self.rows or first_row or self._plan.engine.has_routing):
            return
        if not self.rows:
            raise EngineError("The engine sent no routed experts. It must keep --enable-return-routed-experts.")
        expected = num_prompt + len(self.token_ids) - 1 - first_row
        received = sum(piece.shape[0] for piece in self.rows)
        if received != expected or self.rows[0].start != first_row:
            raise EngineError(
                f"The engine sent {received} routing rows where {expected} from position {first_row} were due."
            )


def _mismatch(detail: str, cause: str = "") -> PrefixMismatch:
    error = PrefixMismatch(f"vLLM prompt tokens do not exactly extend the stored rollout prefix{cause}")
    error.add_note(detail)
    return error


def check_prompt(plan: Plan, echo: EchoedPrompt, resumed: list[int]) -> ExpandedTail:
    """The prompt must be the stored tokens, then the tail with each placeholder expanded, then `resumed`."""
    start, logical, rewrites = plan.branch.num_tokens, plan.tail.token_ids, plan.tail.rewrites
    ranges, rest = _new_ranges(plan, echo), _after_prefix(plan, echo)
    insides = [rest[max(span.offset - start, 0) : span.offset - start + span.length] for span in ranges]
    expanded: list[int] = []
    ends, shifts = [0], [0]  # from each logical position in `ends` on, add the shift to get the expanded one
    for placeholder, inside in zip(plan.tail.placeholders, insides, strict=True):
        expanded += logical[ends[-1] : placeholder.offset]
        expanded += rewrites.unmerged(inside, logical[placeholder.offset]) if rewrites else inside
        ends.append(placeholder.offset + placeholder.length)
        shifts.append(len(expanded) - ends[-1])
    expanded += logical[ends[-1] :]
    expanded, places = rewrites.merged(expanded) if rewrites and ranges else (expanded, None)

    def moved(first: int, end: int) -> tuple[int, int]:
        first, end = (at + shifts[bisect_right(ends, at) - 1] for at in (first, end))
        if places and first < end:
            first, end = places[first], places[end - 1] + 1
        return start + first, start + end

    media: list[PlacedMedia] = []
    for placeholder, span, inside in zip(plan.tail.placeholders, ranges, insides, strict=True):
        first, end = moved(placeholder.offset, placeholder.offset + placeholder.length)
        first = max(first, media[-1].offset + media[-1].length) if media else first  # see `without_overlaps`
        if (span.offset, span.length) != (first, end - first) or not 0 < span.length == len(inside):
            raise _mismatch(f"a media range is at {span.offset}, and its placeholder at {first}")
        media.append(_place(plan, placeholder, span, inside))
    if rest != expanded + resumed:
        raise _mismatch(f"the tail differs at position {start + common_length(rest, expanded + resumed)}")
    return ExpandedTail(expanded, [moved(*span) for span in plan.tail.content], media)


def _after_prefix(plan: Plan, echo: EchoedPrompt) -> list[int]:
    if echo.after_expected:
        return echo.token_ids
    stored = unpack_json_run(plan.branch.expanded)
    if echo.token_ids[: len(stored)] != stored:
        raise _mismatch(f"the stored prefix differs at position {common_length(echo.token_ids, stored)}")
    return echo.token_ids[len(stored) :]


def _new_ranges(plan: Plan, echo: EchoedPrompt) -> list[MediaRange]:
    """The tail's ranges in prompt order, once the history's are found where they were."""
    old, new = plan.branch.media, plan.tail.placeholders
    num_ranges = sum(map(len, echo.ranges.values()))
    if num_ranges != len(old) + len(new):
        hint = "It must support content_parts, and run without use_audio_in_video."
        raise EngineError(f"The engine reported {num_ranges} media ranges for {len(old) + len(new)} items. {hint}")
    is_padded = plan.tail.rewrites and plan.tail.rewrites.merges
    queues = {name: iter(without_overlaps(spans) if is_padded else spans) for name, spans in echo.ranges.items()}
    try:
        for item in old:
            span = next(queues[item.modality])
            if span.offset == item.offset and span.length != item.length:
                change = f"the {item.modality} at position {item.offset} from {item.length} tokens to {span.length}"
                raise _mismatch(change, f": the engine's {item.modality} settings have changed, which takes {change}")
            if span.offset != item.offset:
                raise _mismatch(f"the {item.modality} at position {item.offset} has moved")
        return [next(queues[placeholder.attachment.modality]) for placeholder in new]
    except (KeyError, StopIteration):
        raise _mismatch("the media ranges are of other modalities than the items") from None


def _place(plan: Plan, placeholder: Placeholder, span: MediaRange, inside: list[int]) -> PlacedMedia:
    attachment, shared = placeholder.attachment, placeholder.shared_embed
    kind = MM_TOKEN_TYPES[attachment.modality]
    pads = {token for token, token_kind in plan.special.media_types.items() if token_kind == kind or token == shared}
    embedded = bytes(map(pads.__contains__, inside))
    claimed = b"\1" * len(inside) if span.is_embed is None else span.is_embed
    if 1 not in embedded or not (isinstance(claimed, bool) or bytes(claimed) == embedded):
        raise _mismatch(f"the range at position {span.offset} does not hold {attachment.modality} tokens")
    return PlacedMedia(
        attachment.modality, attachment.hash, span.offset, span.length, embedded if 0 in embedded else None
    )
