"""A turn's tokens in the form that verifiers commits to its trace, which has one node for each message."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pybase64
from verifiers.v1.types import SamplingMask, TurnTokens

from turnbridge.client import Sample, Turn
from turnbridge.client.parts import Json
from turnbridge.wire.arrays import Bools, Ints


def turn_tokens(history: Sequence[Turn | Sample], turn: Turn, media_types: dict[int, int], pending: Any) -> Any:
    """`history` is the branch before the turn, in pieces. `pending` is verifiers' own match of the messages."""
    branch = [*history, turn]
    expanded = np.concatenate([piece.token_ids for piece in branch])
    first_sampled = turn.usage.prompt_tokens
    # verifiers trains on every completion token. A reply outside our loss mask therefore counts as part of the prompt.
    is_trained = bool(turn.mask.any())
    split = first_sampled if is_trained else len(expanded)

    logical, in_logical = _logical(branch, expanded, media_types)
    is_content = np.concatenate([piece.is_content for piece in branch])
    num_known, known_end = _known_prefix(pending, expanded[:first_sampled].tolist())
    ends = _message_ends(pending.prompt[num_known:], is_content[known_end:first_sampled])
    # verifiers takes spans in logical positions, and expands them itself.
    logical_bounds = [int(in_logical[: known_end + end].sum()) for end in (0, *ends)]

    kept = turn.sampling_mask if is_trained else None
    return TurnTokens.model_construct(  # validation would copy each list
        prompt_ids=expanded[:split].tolist(),
        renderer_prompt_ids=logical[: in_logical[:split].sum()].tolist(),
        completion_ids=expanded[split:].tolist(),
        completion_logprobs=turn.logprobs[split - turn.start :].tolist(),
        message_spans=[None] * num_known + list(pairwise(logical_bounds)),
        is_content=is_content[:split][in_logical[:split]].tolist(),
        mm_placeholders=[(item.offset, item.length) for piece in branch for item in piece.media],
        mm_token_type_id_map=media_types,
        routed_experts=_routing(branch, max(known_end - 1, 0)),
        sampling_mask=kept and SamplingMask(kept.ids, kept.counts),
    )


def _logical(branch: Sequence[Turn | Sample], expanded: Ints, media_types: dict[int, int]) -> tuple[Ints, Bools]:
    """The logical tokens, and the expanded positions that stand for them: all text, and each image's first token.

    verifiers finds an image by one placeholder that is also the token of its embeddings. For a model that spells images
    in another way, it gets the expanded tokens as the logical ones.
    """
    pieces = [piece.token_ids if piece.renderer_token_ids is None else piece.renderer_token_ids for piece in branch]
    logical, media = np.concatenate(pieces), [item for piece in branch for item in piece.media]
    in_logical = np.ones(len(expanded), np.bool_)
    for item in media:
        in_logical[item.offset + 1 : item.offset + item.length] = False
    if in_logical.sum() == len(logical) and np.isin(logical, list(media_types)).sum() == len(media):
        return logical, in_logical
    return expanded, np.ones_like(in_logical)


def _known_prefix(pending: Any, prompt: list[int]) -> tuple[int, int]:
    """How many messages, and how many tokens, the trace already holds of this prompt.

    That can differ from the turn's own parent: verifiers matches message by message, and forgives other edits.
    """
    end = 0
    for count, node_id in enumerate(pending.prefix_node_ids):
        held = pending.trace.nodes[node_id].token_ids
        if prompt[end : end + len(held)] != held:
            return count, end
        end += len(held)
    return len(pending.prefix_node_ids), end


def _message_ends(messages: Sequence[Any], is_content: Bools) -> list[int]:
    """Where each new message ends. What follows the last is the generation prompt, which goes to the reply's node.

    The service marks message bodies, and not whose they are. If every message is one text, the bodies are theirs in
    order. Otherwise the last message gets all the tokens. A branch's tokens are the same either way.
    """
    ends: list[int] = (np.flatnonzero(is_content & ~np.append(is_content[1:], False)) + 1).tolist()
    are_texts = all(each.role != "assistant" and isinstance(each.content, str) and each.content for each in messages)
    if are_texts and len(ends) == len(messages):
        return ends
    return [*[0] * (len(messages) - 1), max(ends, default=0)] if messages else []


def _routing(branch: Sequence[Turn | Sample], start: int) -> Json | None:
    """The rows from position `start` on. The one before the new tokens replaces verifiers' stand-in for it."""
    held = [piece.routed_experts for piece in branch if piece.routed_experts]
    if not held:
        return None
    rows = np.concatenate([piece.array[max(start - piece.start, 0) :] for piece in held])
    data = pybase64.b64encode(rows.tobytes())
    return {"data": data, "shape": list(rows.shape), "start": start, "dtype": rows.dtype.name}
