"""One answer of the engine, checked chunk by chunk as it arrives."""

from turnbridge.errors import EngineError, EngineGlitch
from turnbridge.rollout.exchange import Chunk, Rows
from turnbridge.rollout.plan import Plan
from turnbridge.rollout.prompt_check import ExpandedTail, check_prompt
from turnbridge.wire.tokens import WeightVersion

_MISSING_LOGPROB = -9999.0
_ROUNDING = 1e-3


class Answer:
    def __init__(self, plan: Plan, resumed: list[int], max_tokens: int, first_row: int) -> None:
        self.tail: ExpandedTail | None = None
        self.token_ids: list[int] = []
        self.logprobs: list[float] = []
        self.sampling_mask: list[list[int]] = []
        self.rows: list[Rows] = []
        self.weight_versions: list[WeightVersion] = []
        self.finish_reason: str | None = None
        self.stop_reason: int | str | None = None
        self.num_cached: int | None = None
        self._plan = plan
        self._resumed = resumed
        self._max_tokens = max_tokens
        self._first_row = first_row

    def add(self, chunk: Chunk) -> None:
        """When this returns, the chunk's tokens may be shown to the caller."""
        if chunk.token_ids:
            self._check_tokens(chunk)
        if chunk.echo and (chunk.token_ids or chunk.finish_reason != "abort"):
            self.tail = check_prompt(self._plan, chunk.echo, self._resumed)
        if chunk.token_ids and self.tail is None:
            raise EngineError("The engine did not return prompt_token_ids, so its prompt cannot be checked.")
        self.token_ids += chunk.token_ids
        self.logprobs += chunk.logprobs
        self.sampling_mask += chunk.sampling_mask or ()
        if chunk.rows:
            self.rows.append(chunk.rows)
        self.weight_versions = chunk.weight_versions or self.weight_versions
        if chunk.finish_reason:
            self.finish_reason, self.stop_reason = chunk.finish_reason, chunk.stop_reason
        if chunk.num_cached is not None:
            self.num_cached = chunk.num_cached

    def _check_tokens(self, chunk: Chunk) -> None:
        ids, logprobs, kept = chunk.token_ids, chunk.logprobs, chunk.sampling_mask
        if self.finish_reason or len(self.token_ids) + len(ids) > self._max_tokens:
            raise EngineError("The engine sent more tokens than were asked for.")
        if min(logprobs) <= _MISSING_LOGPROB:
            raise EngineError("The engine has no logprob for a sampled token (-9999.0).")
        if max(logprobs) > _ROUNDING:
            raise EngineError("The engine sent a logprob above 0. Is its --logprobs-mode one that returns logits?")
        if not self._plan.model.placeholder_ids.isdisjoint(ids):
            raise EngineGlitch("The model sampled a media placeholder, which would take a later turn's media.")
        if kept is not None and (len(kept) != len(ids) or not all(map(list.__contains__, kept, ids))):
            raise EngineError("The engine's sampling masks do not fit the sampled tokens.")

    def check_whole(self) -> None:
        if self.finish_reason not in ("stop", "length", "repetition", "abort"):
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
        if not (self.rows or self._first_row or self._plan.engine.has_routing):
            return
        if not self.rows:
            raise EngineError("The engine sent no routed experts. It must keep --enable-return-routed-experts.")
        expected = num_prompt + len(self.token_ids) - 1 - self._first_row
        received = sum(piece.shape[0] for piece in self.rows)
        if received != expected or self.rows[0].start not in (None, self._first_row):
            raise EngineError(
                f"The engine sent {received} routing rows where {expected} from position {self._first_row} were due."
            )
