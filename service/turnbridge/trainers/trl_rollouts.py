"""What both of TRL's trainers need: their config as a rollout's options, and samples checked against it.

Nothing here imports TRL or torch.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from msgspec import Struct

from turnbridge.client import Sample
from turnbridge.trainers.episode import Row
from turnbridge.wire.arrays import Ints
from turnbridge.wire.tokens import TurnSpan

Message = dict[str, Any]
Options = Mapping[str, Any] | Callable[[Row], Mapping[str, Any]]
"""For `client.create`: the same for every rollout, or a function of its row."""

NO_PROMPT = ({"role": "user", "content": ""},)
"""TRL reads a `prompt` from every row. An episode needs none, so a row without one gets this."""

_REMOVE_TOKENS = {"top_k", "top_p", "min_p", "allowed_token_ids", "bad_words", "min_tokens", "structured_outputs"}
"""Sampling options that only rule tokens out. Given the tokens that were left, a trainer can do the same."""


def rollout_options(config: Any, given: Options, row: Row) -> dict[str, Any]:
    """`config` is a `GRPOConfig` or an `AsyncGRPOConfig`. The user's own options win over it, key by key."""
    options = given(row) if callable(given) else given
    sampling = {name: getattr(config, name, None) for name in ("temperature", "top_p", "top_k", "min_p")}
    sampling["repetition_penalty"] = getattr(config, "repetition_penalty", None)
    sampling["max_tokens"] = config.max_completion_length
    sampling |= (getattr(config, "generation_kwargs", None) or {}) | dict(options.get("sampling") or {})
    template_kwargs = (config.chat_template_kwargs or {}) | dict(options.get("template_kwargs") or {})
    return {**options, "sampling": sampling, "template_kwargs": template_kwargs or None}


class Branch(Struct, frozen=True):
    """A sample that has tokens to train on."""

    sample: Sample
    candidates: list[Ints | None]
    """For each token in the loss mask, the ids that it was drawn from. None stands for the whole vocabulary."""

    @property
    def positions(self) -> np.ndarray[tuple[int, ...], np.dtype[np.intp]]:
        return np.flatnonzero(self.sample.mask)


def branches_of(samples: list[Sample], temperature: float, modalities: set[str]) -> list[Branch]:
    """Raises ValueError for a sample whose logprobs a trainer at this temperature could not compute again."""
    branches = []
    for sample in samples:
        if not sample.mask.any():
            continue
        if unknown := {item.modality for item in sample.media} - modalities:
            raise ValueError(f"Rollout {sample.rollout} has {min(unknown)} input, which this trainer cannot pass on.")
        kept = _kept_ids(sample)
        candidates: list[Ints | None] = []
        for turn in sample.turn_spans:
            positions = turn.first_sampled + np.flatnonzero(sample.mask[turn.first_sampled : turn.end])
            if len(positions):
                _check_sampling(sample, turn, temperature)
                listed = turn.sampling.allowed_token_ids
                allowed = np.unique(np.array(listed, np.int32)) if listed else None
                candidates += [kept.get(position, allowed) for position in positions.tolist()]
        branches.append(Branch(sample, candidates))
    return branches


def _kept_ids(sample: Sample) -> dict[int, Ints]:
    """By position, from an engine that returns sampling masks."""
    if (mask := sample.sampling_mask) is None:
        return {}
    pieces = np.split(mask.ids, mask.counts.cumsum()[:-1])
    return {at: ids for at, ids in zip(np.flatnonzero(sample.sampled).tolist(), pieces, strict=True) if len(ids)}


def _check_sampling(sample: Sample, turn: TurnSpan, temperature: float) -> None:
    where, sampling = f"Turn {turn.id} of rollout {sample.rollout}", turn.sampling
    if (used := 1.0 if sampling.temperature is None else sampling.temperature) != temperature:
        raise ValueError(f"{where} was sampled at temperature {used:g}, and the trainer's is {temperature:g}.")
    shaping = {*sampling.shaping_keys, *(["structured_outputs"] if turn.constrained else [])}
    if shaping and sample.logprobs_mode != "processed_logprobs":
        raise ValueError(f"{where} has raw logprobs, which ignore its {min(shaping)}. Use processed_logprobs.")
    if unknown := shaping - _REMOVE_TOKENS - {"temperature"}:
        raise ValueError(f"{where} was sampled with {min(unknown)}, which TRL's logprobs leave out.")
    if sample.sampling_mask is None and (unknown := shaping - {"temperature", "allowed_token_ids"}):
        raise ValueError(
            f"{where} was sampled with {min(unknown)}, so the trainer needs the tokens that were left. "
            "Start vLLM with --return-sampling-mask and set top_k, or sample without it."
        )


def completion_of(samples: list[Sample]) -> list[Message]:
    """For reward functions and logs: the newest branch's messages from its first reply on, without their media."""
    if not samples or not samples[-1].messages:
        return []
    messages = samples[-1].messages
    replies = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
    first = replies[-len(samples[-1].turns) :][0]  # earlier ones are examples in the prompt
    return [{**message, "content": _text_of(message.get("content"))} for message in messages[first:]]


def _text_of(content: str | list[Message] | None) -> str:
    return "".join(part.get("text") or "" for part in content) if isinstance(content, list) else content or ""
