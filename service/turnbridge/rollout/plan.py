"""Settle what a turn will ask of the engine, and refuse it here if it cannot be served exactly."""

from collections.abc import Mapping
from typing import Any

import msgspec
from blake3 import blake3
from msgspec import Struct, structs

from turnbridge.errors import BudgetExceeded, ContextLengthExceeded, InvalidRequest
from turnbridge.render.types import Tail
from turnbridge.rollout.branch import Branch
from turnbridge.rollout.exchange import EngineFacts
from turnbridge.wire.sampling import Sampling

_LEAST_TEMPERATURE = 0.01  # vLLM silently raises anything between 0 and this

_NEUTRAL: dict[str, tuple[object, ...]] = {
    "temperature": (0, 1),
    "top_p": (1,),
    "top_k": (-1, 0),
    "min_p": (0,),
    "presence_penalty": (0,),
    "frequency_penalty": (0,),
    "repetition_penalty": (1,),
    "min_tokens": (0,),
    "logit_bias": ({},),
    "allowed_token_ids": ([],),
    "bad_words": ([],),
    "thinking_token_budget": (),
}
"""The options that act on the logits, with the values at which they do nothing."""
_TRUNCATING = ("top_p", "top_k", "min_p")
_GRAMMARS = ("json", "regex", "choice", "grammar", "json_object", "structural_tag")


class ModelTokens(Struct, frozen=True):
    """The token ids that have a meaning for the core."""

    stop_ids: list[int]
    banned_words: list[str]
    placeholder_ids: frozenset[int]
    type_of: Mapping[int, int]
    """The ids that take media embeddings, with their `mm_token_type_ids` value."""


class Plan(Struct, frozen=True):
    branch: Branch
    tail: Tail
    sampling: Sampling
    model: ModelTokens
    engine: EngineFacts
    budget: int | None
    """The rollout's `max_context_tokens`."""

    def max_tokens(self, num_prompt: int) -> int:
        """How long a reply may be after this many expanded tokens."""
        context = self.engine.context_length
        if self.budget is not None and self.budget <= min(num_prompt, context):
            raise BudgetExceeded(
                f"The prompt has {num_prompt} tokens, which leaves no room in max_context_tokens ({self.budget}).",
                "messages",
            )
        if context <= num_prompt:
            raise ContextLengthExceeded(
                f"This model's maximum context length is {context} tokens, and the prompt has {num_prompt}.", "messages"
            )
        return min(context - num_prompt, (self.budget or context) - num_prompt, self.sampling.max_tokens or context)

    @property
    def can_resume(self) -> bool:
        """False where vLLM's sampling depends on which tokens are the reply's, as they move into the prompt."""
        sampling = self.sampling
        return not (
            sampling.structured_outputs
            or sampling.presence_penalty
            or sampling.frequency_penalty
            or sampling.bad_words
            or sampling.repetition_detection
            or sampling.thinking_token_budget is not None
        )

    def params(self) -> dict[str, Any]:
        """vLLM's `sampling_params`, but for the keys that change as a reply is resumed."""
        sampling, model = self.sampling, self.model
        params: dict[str, Any] = msgspec.to_builtins(sampling) | {"logprobs": 0}
        # vLLM stops at `stop_token_ids` even under `ignore_eos`.
        if stop_ids := [*(() if sampling.ignore_eos else model.stop_ids), *(sampling.stop_token_ids or ())]:
            params["stop_token_ids"] = stop_ids
        if bad_words := [*model.banned_words, *(sampling.bad_words or ())]:
            params["bad_words"] = bad_words
        return params | ({"skip_special_tokens": False} if sampling.stops else {"detokenize": False})


def mix_seed(seed: int, place: bytes) -> int:
    return int.from_bytes(blake3(b"%d:%s" % (seed, place)).digest(8)) >> 1


def check_sampling(sampling: Sampling) -> None:
    """The rules between keys. They need no engine."""
    if (sampling.min_tokens or 0) > (sampling.max_tokens or 2**31):
        raise InvalidRequest("min_tokens is above max_tokens.", "sampling.min_tokens")
    grammar = sampling.structured_outputs
    if grammar and sum(getattr(grammar, kind) is not None for kind in _GRAMMARS) != 1:
        raise InvalidRequest(f"Give exactly one of {', '.join(_GRAMMARS)}.", "sampling.structured_outputs")


def settle_sampling(sampling: Sampling, engine: EngineFacts, *, accept_raw: bool) -> Sampling:
    """The sampling that this engine will really use."""
    check_sampling(sampling)
    temperature = 1.0 if sampling.temperature is None else sampling.temperature
    sampling = structs.replace(sampling, temperature=temperature and max(temperature, _LEAST_TEMPERATURE))
    if engine.has_sampling_mask and not (temperature and (sampling.top_k or 0) > 0):
        raise InvalidRequest(
            "The engine runs with --return-sampling-mask, which needs top_k above 0 and temperature above 0.",
            "sampling.top_k" if temperature else "sampling.temperature",
        )
    if engine.logprobs_mode == "raw_logprobs" and not accept_raw and (keys := shaping_keys(sampling)):
        raise InvalidRequest(
            f"The engine returns raw logprobs, which ignore {keys[0]}. Start vLLM with --logprobs-mode "
            "processed_logprobs, or turnbridge with --logprobs-mode raw_logprobs to accept them.",
            f"sampling.{keys[0]}",
        )
    return sampling


def shaping_keys(sampling: Sampling) -> list[str]:
    """The options that make processed logprobs differ from raw ones. Greedy sampling truncates nothing."""
    ignored = _TRUNCATING if sampling.temperature == 0 else ()
    return [
        key for key, value in sampling.given.items() if value not in _NEUTRAL.get(key, [value]) and key not in ignored
    ]
