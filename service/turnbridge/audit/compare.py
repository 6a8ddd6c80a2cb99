"""Compare a stored branch with what the engine reports when all of it is one prompt."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from msgspec import structs

from turnbridge.audit.report import LogprobGap, RoutingAgreement, SampleAudit, TokenMismatch
from turnbridge.engine.protocol import Chunk
from turnbridge.errors import EngineError
from turnbridge.rollout.records import TurnRecord
from turnbridge.wire.arrays import Bools, Floats, Ints
from turnbridge.wire.tokens import RoutedExperts, Tokens


def compare(records: Sequence[TurnRecord], stored: Tokens, num_sent: int, replay: Chunk) -> SampleAudit:
    """`replay` is the engine's answer to a prompt that stood for the first `num_sent` stored tokens."""
    if replay.prompt is None:
        raise EngineError("The engine did not send its prompt's token ids.")
    version = replay.weight_versions[-1].version if replay.weight_versions else None
    found = SampleAudit(
        leaf=records[-1].id,
        num_tokens=len(stored.token_ids),
        num_sampled=int(stored.sampled.sum()),
        sampled_versions=list(dict.fromkeys(span.version for span in stored.weight_versions)),
        engine_version=version,
        mismatch=_mismatch(records, stored.token_ids[:num_sent], np.array(replay.prompt.token_ids, np.int32)),
    )
    if found.mismatch:
        return found
    gaps = np.full(found.num_tokens, np.nan)
    gaps[:num_sent] = np.abs(stored.logprobs[:num_sent] - (replay.prompt_logprobs or np.nan))
    scored, unscored = _scored(records, gaps)
    is_stale = np.zeros(found.num_tokens, np.bool_)
    for span in stored.weight_versions:
        is_stale[span.start : span.end] = version not in (None, span.version)
    return structs.replace(
        found,
        logprobs=_gap(gaps, scored & ~is_stale),
        stale_logprobs=_gap(gaps, scored & is_stale),
        unscored=unscored,
        routing=_agreement(stored.routed_experts, replay.rows) if stored.routed_experts and replay.rows else None,
    )


def _mismatch(records: Sequence[TurnRecord], stored: Ints, echoed: Ints) -> TokenMismatch | None:
    shared = min(len(stored), len(echoed))
    at = int(next(iter(np.flatnonzero(stored[:shared] != echoed[:shared])), shared))
    if at == len(stored) == len(echoed):
        return None
    turn = next((record for record in records if at < record.tokens.end), records[-1])
    ours, theirs = (int(ids[at]) if at < len(ids) else None for ids in (stored, echoed))
    return TokenMismatch(at, turn.id, ours, theirs)


def _scored(records: Sequence[TurnRecord], gaps: Floats) -> tuple[Bools, dict[str, int]]:
    """Prompt logprobs are always raw. A processed one equals them only where sampling left the logits alone."""
    scored, unscored = np.zeros(len(gaps), np.bool_), Counter[str]()
    for record in records:
        tokens, sampling = record.tokens, record.sampling
        keys = [*sampling.shaping_keys, *(["structured_outputs"] if sampling.structured_outputs else [])]
        if keys and record.logprobs_mode == "processed_logprobs":
            unscored[", ".join(keys)] += tokens.num_sampled
        else:
            reply = slice(tokens.first_sampled, tokens.end)
            scored[reply] = ~np.isnan(gaps[reply])
            unscored["no prompt logprob"] += tokens.num_sampled - int(scored[reply].sum())
    return scored, dict(+unscored)


def _gap(gaps: Floats, where: Bools) -> LogprobGap | None:
    (positions,) = where.nonzero()
    if not len(positions):
        return None
    found = gaps[positions]
    return LogprobGap(len(found), float(found.mean()), float(found.max()), int(positions[found.argmax()]))


def _agreement(stored: RoutedExperts, replayed: RoutedExperts) -> RoutingAgreement:
    num_rows = stored.shape[0]
    ours, theirs = (np.frombuffer(rows.data, rows.dtype).reshape(rows.shape)[:num_rows] for rows in (stored, replayed))
    if ours.shape != theirs.shape:
        return RoutingAgreement(num_rows, 0.0, 0.0)
    same = (np.sort(ours) == np.sort(theirs)).all(axis=2)
    return RoutingAgreement(num_rows, float(same.all(axis=1).mean()), float(same.mean()))
