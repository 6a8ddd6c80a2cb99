"""One reply, stitched from as many engine calls as weight updates cut it into."""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Literal

import numpy as np
from msgspec import Raw, Struct, structs

from turnbridge.engine.protocol import EngineFailure, GenerateRequest
from turnbridge.errors import EngineError
from turnbridge.rollout.records import TurnTokens, join_routing, join_versions, pack_ids
from turnbridge.turn.checks import ExpandedTail, Generation
from turnbridge.turn.plan import Plan
from turnbridge.wire.tokens import RoutedExperts, WeightVersion

Decode = Callable[[list[int]], str]


class KnownPrompt(Struct, frozen=True):
    """The routing of the tail's start, which the engine need not send. See `sharing.py`."""

    rows: Sequence[RoutedExperts] = ()
    token_ids: bytes = b""
    """The expanded tokens that the tail must start with for `rows` to hold, packed."""
    tail: ExpandedTail | None = None
    """All of it, if a sibling has had it expanded."""


NOTHING_KNOWN = KnownPrompt()


class OtherPrompt(EngineFailure):
    """The engine expanded the tail to other tokens than the known routing is for."""


class Completion:
    """Until `finish_reason` is set: get the `next_generation`, add the engine's chunks to it, and `accept` it."""

    def __init__(self, plan: Plan, decode: Decode, known: KnownPrompt = NOTHING_KNOWN) -> None:
        self.plan = plan
        self.token_ids: list[int] = []
        self.finish_reason: Literal["stop", "length"] | None = None
        self.stop_reason: int | str | None = None
        self.restarts = 0
        self._decode = decode
        self._generations: list[Generation] = []
        self._is_stepping = False
        self._start_from(known)

    def _start_from(self, known: KnownPrompt) -> None:
        self._known, plan = known, self.plan
        self.tail = known.tail or (None if plan.tail.placeholders else ExpandedTail(plan.tail.token_ids, [], []))
        self.max_tokens = plan.max_tokens(self.num_prompt)

    def confirm_prompt(self, generation: Generation) -> None:
        """Call it when the generation's prompt has been checked, before any of its tokens is shown."""
        known, tail = self._known, generation.tail
        if known.tail and tail == known.tail:
            generation.tail = known.tail  # so that siblings hold one copy
        elif tail and known.token_ids and not self._generations:
            start = pack_ids(tail.token_ids[: len(known.token_ids) // 4])
            if known.tail or start != known.token_ids:
                raise OtherPrompt

    def forget_known(self) -> bool:
        """Goes on as if nothing had been known of the prompt. False if that changes nothing, or it is too late."""
        if self._generations or not self._known.token_ids:
            return False
        self._start_from(NOTHING_KNOWN)
        return True

    @property
    def num_prompt(self) -> int:
        """A lower bound until the engine has expanded the tail's media."""
        return self.plan.branch.num_tokens + len((self.tail or self.plan.tail).token_ids)

    @property
    def num_cached(self) -> int | None:
        return self._generations[0].num_cached

    @property
    def speech(self) -> Raw:
        return self._generations[-1].speech

    @property
    def is_measuring(self) -> bool:
        """Only the engine knows how many tokens new media takes. Under a token budget, one token is sampled first."""
        return self.tail is None and self.plan.budget is not None

    def next_generation(self) -> Generation:
        plan, sampling, done = self.plan, self.plan.sampling, self.token_ids
        # vLLM cannot see a stop string that starts in the prompt. If one may, go one token at a time and look for it.
        self._is_stepping = self.is_measuring or may_straddle(done, sampling.stops, self._decode)
        max_tokens = 1 if self._is_stepping else self.max_tokens - len(done)
        first_row = plan.branch.num_rows + sum(piece.shape[0] for piece in self.routing)
        own_stop_ids = () if sampling.ignore_eos else plan.special.stop_ids  # vLLM's `ignore_eos` does not cover them
        request = GenerateRequest(
            history=plan.branch.logical,
            token_ids=plan.tail.token_ids + done if done else plan.tail.token_ids,
            expected=plan.branch.expanded,
            media=[*plan.branch.media, *(placeholder.attachment for placeholder in plan.tail.placeholders)],
            placeholder_ids=plan.special.placeholder_ids,
            rewrites=plan.tail.rewrites,
            sampling=structs.replace(
                sampling,
                max_tokens=max_tokens,
                min_tokens=sampling.min_tokens and min(max(sampling.min_tokens - len(done), 0), max_tokens),
                stop_token_ids=[*own_stop_ids, *(sampling.stop_token_ids or ())] or None,
                bad_words=[*plan.special.placeholders, *(sampling.bad_words or ())] or None,
            ),
            num_top_logprobs=plan.num_top_logprobs,
            first_row=first_row if first_row or plan.engine.has_routing else None,
            speech=None if self.is_measuring else plan.speech,
        )
        return Generation(plan, request, done)

    def accept(self, generation: Generation) -> None:
        generation.check_whole()
        if generation.tail is None or not generation.token_ids:
            return
        first = self._generations[0] if self._generations else generation
        if (generation.tail, bool(generation.sampling_mask)) != (first.tail, bool(first.sampling_mask)):
            raise EngineError("The engine changed how it expands media or masks sampling in the middle of a reply.")
        was_measuring, self.tail = self.is_measuring, generation.tail
        self.max_tokens = self.plan.max_tokens(self.num_prompt)
        if was_measuring and not self.plan.can_resume:
            return  # The one token is always discarded. To keep it only when it stops would favour empty replies.
        self._generations.append(generation)
        self.token_ids = self.token_ids + generation.token_ids.tolist()
        if len({self.plan.branch.row_shape, *(piece.shape[1:] for piece in self.routing)} - {None}) > 1:
            raise EngineError("The engine's routing rows have another shape than those already held.")
        if not (self.plan.speech and generation.finish_reason == "abort"):  # its text may be whole, but not its speech
            self._finish_if_ended(generation)
        if not (self.finish_reason or self.plan.can_resume):
            self._generations, self.token_ids = [], []
            self.restarts += 1

    def _finish_if_ended(self, generation: Generation) -> None:
        sampling = self.plan.sampling
        may_stop = len(self.token_ids) > (sampling.min_tokens or 0)
        if generation.finish_reason == "stop" and not isinstance(generation.stop_reason, str):
            self.finish_reason, self.stop_reason = "stop", generation.stop_reason
        elif self._is_stepping and may_stop and (stop := completed_stop(self.token_ids, sampling.stops, self._decode)):
            self.finish_reason, self.stop_reason = "stop", stop
        elif generation.finish_reason == "stop":
            self.finish_reason, self.stop_reason = "stop", generation.stop_reason
        elif len(self.token_ids) >= self.max_tokens or not (self._is_stepping or generation.finish_reason == "abort"):
            self.finish_reason, self.stop_reason = "length", generation.stop_reason

    @property
    def routing(self) -> list[RoutedExperts]:
        """The turn's rows so far, in pieces."""
        return [*self._known.rows, *(piece for generation in self._generations for piece in generation.rows)]

    def tokens(self) -> TurnTokens:
        """With the routing's shape. Its data is in `routing`."""
        plan, tail = self.plan, self.tail
        rows = [RoutedExperts(shape=piece.shape, dtype=piece.dtype, start=piece.start) for piece in self.routing]
        assert tail is not None and self.finish_reason
        kept = [ids for generation in self._generations for ids in generation.sampling_mask]
        top = [piece for generation in self._generations for piece in generation.top_logprobs]
        versions, at = [], self.num_prompt
        for each in self._generations:
            versions += [WeightVersion(span.version, at + span.start, at + span.end) for span in each.weight_versions]
            at += len(each.token_ids)
        return TurnTokens(
            start=plan.branch.num_tokens,
            expanded=pack_ids(tail.token_ids + self.token_ids),
            logical=pack_ids(plan.tail.token_ids + self.token_ids) if tail.token_ids != plan.tail.token_ids else None,
            num_sampled=len(self.token_ids),
            content=tail.content,
            logprobs=b"".join(np.array(generation.logprobs, "<f8").tobytes() for generation in self._generations),
            media=tail.media,
            rows=join_routing(rows) if rows else None,
            sampling_mask=(pack_ids(list(chain(*kept))), pack_ids(list(map(len, kept)))) if kept else None,
            weight_versions=join_versions(versions),
            top_logprobs=(
                b"".join(each.ids.tobytes() for each in top),
                b"".join(each.logprobs.tobytes() for each in top),
            )
            if top
            else None,
        )


def _ending(token_ids: list[int], stops: Sequence[str], decode: Decode) -> tuple[str, str]:
    """Enough of the text's end to hold any stop string: before the last token, and with it."""
    recent = token_ids[-max(len(stop.encode()) for stop in stops) - 4 :]
    return decode(recent[:-1]), decode(recent)


def may_straddle(token_ids: list[int], stops: Sequence[str], decode: Decode) -> bool:
    """Whether the text ends in the start of a stop string, or in part of a character."""
    if not (token_ids and stops):
        return False
    _, text = _ending(token_ids, stops, decode)
    return text.endswith(("\ufffd", *(stop[:length] for stop in stops for length in range(1, len(stop)))))


def completed_stop(token_ids: list[int], stops: Sequence[str], decode: Decode) -> str | None:
    """The stop string that the last token completes."""
    if not stops:
        return None
    before, text = _ending(token_ids, stops, decode)
    known = len(before.rstrip("\ufffd"))
    ends = {
        at + len(stop): stop for stop in reversed(stops) if (at := text.find(stop, max(known - len(stop) + 1, 0))) >= 0
    }
    return ends[min(ends)] if ends else None
