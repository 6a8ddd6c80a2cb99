"""A reply in the making, stitched from as many engine answers as weight updates cut it into."""

from itertools import chain
from typing import Any, Literal

import numpy as np

from turnbridge.errors import EngineError
from turnbridge.rollout.answer import Answer
from turnbridge.rollout.exchange import Query, Rows
from turnbridge.rollout.plan import Plan
from turnbridge.rollout.prompt_check import ExpandedTail
from turnbridge.rollout.records import RowLayout, TurnTokens, pack_ids
from turnbridge.rollout.routing import join_rows
from turnbridge.rollout.stops import Decode, completed_stop, may_straddle
from turnbridge.wire.tokens import WeightVersion


def join_versions(spans: list[WeightVersion]) -> list[WeightVersion]:
    joined: list[WeightVersion] = []
    for span in spans:
        if joined and (joined[-1].version, joined[-1].end) == (span.version, span.start):
            joined[-1] = WeightVersion(span.version, joined[-1].start, span.end)
        elif span.start < span.end:
            joined.append(span)
    return joined


class Draft:
    """Call `ask`, feed the answer, and `accept` it, until `finish_reason` is set."""

    def __init__(self, plan: Plan, decode: Decode) -> None:
        self.plan = plan
        self.token_ids: list[int] = []
        self.finish_reason: Literal["stop", "length"] | None = None
        self.stop_reason: int | str | None = None
        self._decode = decode
        self._answers: list[Answer] = []
        self._stepping = False
        self._tail = None if plan.tail.placeholders else ExpandedTail(plan.tail.token_ids, [], [])
        self.max_tokens = plan.max_tokens(self.num_prompt)

    @property
    def num_prompt(self) -> int:
        """A lower bound until the engine has expanded the tail's media."""
        return self.plan.branch.num_tokens + len((self._tail or self.plan.tail).token_ids)

    @property
    def num_cached(self) -> int | None:
        return self._answers[0].num_cached

    @property
    def is_measuring(self) -> bool:
        """With new media, only the engine can tell how much of a token budget is left. One token finds out."""
        return self._tail is None and self.plan.budget is not None

    def ask(self) -> tuple[Query, Answer]:
        plan, done = self.plan, self.token_ids
        # Going on one token at a time finds a stop string across the join with no token to take back.
        self._stepping = self.is_measuring or may_straddle(done, plan.sampling.stops, self._decode)
        max_tokens = 1 if self._stepping else self.max_tokens - len(done)
        first_row = plan.branch.num_rows + sum(piece.shape[0] for piece in self._rows())
        params: dict[str, Any] = plan.params() | {"max_tokens": max_tokens}
        if plan.sampling.min_tokens:
            params["min_tokens"] = min(max(plan.sampling.min_tokens - len(done), 0), max_tokens)
        if first_row or plan.engine.has_routing:
            params["routed_experts_prompt_start"] = first_row
        new_media = [placeholder.attachment for placeholder in plan.tail.placeholders]
        branch = plan.branch
        query = Query(branch.logical, plan.tail.token_ids + done, branch.expanded, branch.media, new_media, params)
        return query, Answer(plan, done, max_tokens, first_row)

    def accept(self, answer: Answer) -> None:
        answer.check_whole()
        if answer.tail is None or not answer.token_ids:
            return
        if self._answers and (answer.tail, bool(answer.sampling_mask)) != (self._tail, self._has_sampling_mask()):
            raise EngineError("The engine changed how it expands media or masks sampling in the middle of a reply.")
        was_measuring, self._tail = self.is_measuring, answer.tail
        self.max_tokens = self.plan.max_tokens(self.num_prompt)
        self._answers.append(answer)
        self.token_ids = self.token_ids + answer.token_ids
        if len({self.plan.branch.row_shape, *(piece.shape[1:] for piece in self._rows())} - {None}) > 1:
            raise EngineError("The engine's routing rows have another shape than those already held.")
        if self.plan.can_resume or not was_measuring:  # to keep it only if it ends the reply would favour such ends
            self._settle(answer)
        if not (self.finish_reason or self.plan.can_resume):
            self._answers, self.token_ids = [], []

    def _settle(self, answer: Answer) -> None:
        sampling = self.plan.sampling
        may_stop = len(self.token_ids) > (sampling.min_tokens or 0)
        if answer.finish_reason == "stop" and not isinstance(answer.stop_reason, str):
            self.finish_reason, self.stop_reason = "stop", answer.stop_reason
        elif self._stepping and may_stop and (stop := completed_stop(self.token_ids, sampling.stops, self._decode)):
            self.finish_reason, self.stop_reason = "stop", stop
        elif answer.finish_reason == "stop":
            self.finish_reason, self.stop_reason = "stop", answer.stop_reason
        elif len(self.token_ids) >= self.max_tokens or not (self._stepping or answer.finish_reason == "abort"):
            self.finish_reason, self.stop_reason = "length", answer.stop_reason

    def _rows(self) -> list[Rows]:
        return [piece for answer in self._answers for piece in answer.rows]

    def _has_sampling_mask(self) -> bool:
        return bool(self._answers[0].sampling_mask)

    def tokens(self) -> tuple[TurnTokens, bytes | memoryview]:
        """The finished turn's tokens, and its packed routing rows."""
        plan, tail = self.plan, self._tail
        assert tail is not None and self.finish_reason
        rows = join_rows(pieces) if (pieces := self._rows()) else None
        kept = [ids for answer in self._answers for ids in answer.sampling_mask]
        versions, at = [], self.num_prompt
        for answer in self._answers:
            versions += [WeightVersion(span.version, at + span.start, at + span.end) for span in answer.weight_versions]
            at += len(answer.token_ids)
        tokens = TurnTokens(
            start=plan.branch.num_tokens,
            expanded=pack_ids(tail.token_ids + self.token_ids),
            logical=pack_ids(plan.tail.token_ids + self.token_ids) if tail.token_ids != plan.tail.token_ids else None,
            num_sampled=len(self.token_ids),
            content=tail.content,
            logprobs=b"".join(np.array(answer.logprobs, "<f8").tobytes() for answer in self._answers),
            media=tail.media,
            rows=RowLayout(rows.shape, rows.dtype, plan.branch.num_rows) if rows else None,
            sampling_mask=(pack_ids(list(chain(*kept))), pack_ids(list(map(len, kept)))) if kept else None,
            weight_versions=join_versions(versions),
        )
        return tokens, rows.data if rows else b""
