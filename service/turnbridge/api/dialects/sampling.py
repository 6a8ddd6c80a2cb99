"""What a harness may decide about its reply. The trainer owns the distribution."""

from typing import Any

import msgspec
from msgspec import structs

from turnbridge.api.dialects.dialect import Dialect, without_nulls
from turnbridge.api.dialects.fields import unsupported
from turnbridge.bridge.flight import ReplyForm
from turnbridge.bridge.shortcuts import Toolkit
from turnbridge.errors import InvalidRequest
from turnbridge.limits import invalid_request
from turnbridge.wire.sampling import Sampling

_DISTRIBUTION = (
    *("temperature", "top_p", "top_k", "min_p", "seed"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty", "logit_bias"),
)


def template_kwargs(dialect: Dialect) -> dict[str, Any]:
    """Thinking and effort reach only a template that reads them."""
    wishes, options = dialect.wishes, dialect.rollout.options
    thinking = False if wishes.effort == "none" else wishes.thinking
    switches = without_nulls({"enable_thinking": thinking, "reasoning_effort": wishes.effort})
    asked = {name: value for name, value in switches.items() if name in dialect.bridge.renderer.chat_template}
    asked |= dialect.sent.chat_template_kwargs
    own = options.template_kwargs or {}
    return own | asked if options.harness_sampling else asked | own


def steer(dialect: Dialect, toolkit: Toolkit) -> tuple[Sampling, ReplyForm | None]:
    """The keys that override the rollout's, and the form that the reply must have."""
    own, wishes = dialect.rollout.options.sampling or Sampling(), dialect.wishes
    names = _callable(dialect, toolkit)
    is_forced = wishes.choice.mode == "required"
    max_tokens = wishes.max_tokens and min(wishes.max_tokens, own.max_tokens or wishes.max_tokens)
    closers = _call_closers(dialect) if names and not is_forced and not wishes.parallel else []
    openers = _call_openers(dialect) if toolkit.setup.tools and not names else []
    sampling = structs.replace(
        _distribution(dialect),
        max_tokens=max_tokens,
        min_tokens=max_tokens if max_tokens and (own.min_tokens or 0) > max_tokens else None,
        stop=_joined(own.stops, [stop for stop in wishes.stops if stop]),
        stop_token_ids=_joined(own.stop_token_ids, [*wishes.stop_token_ids, *closers]),
        bad_words=_joined(own.bad_words, openers),
        structured_outputs=None if is_forced else wishes.grammar,
    )
    schema = None if is_forced else wishes.schema
    return sampling, ReplyForm(names, wishes.parallel, schema) if is_forced or schema is not None else None


def for_choice(sampling: Sampling, index: int) -> Sampling:
    """One seed would make all the choices alike."""
    if not index or sampling.seed in (None, -1):
        return sampling
    return structs.replace(sampling, seed=((sampling.seed or 0) + index) % 2**63)


def _distribution(dialect: Dialect) -> Sampling:
    if not dialect.rollout.options.harness_sampling:
        if dialect.sent.logit_bias:
            raise unsupported("logit_bias", "the rollout does not set harness_sampling")
        return Sampling()
    try:
        return msgspec.convert({key: getattr(dialect.sent, key) for key in _DISTRIBUTION}, Sampling, str_keys=True)
    except msgspec.ValidationError as error:
        raise invalid_request(str(error)) from error


def _joined(own: list[Any] | None, asked: list[Any]) -> list[Any] | None:
    return list(dict.fromkeys([*(own or ()), *asked])) if asked else None


def _callable(dialect: Dialect, toolkit: Toolkit) -> list[str]:
    choice, names = dialect.wishes.choice, toolkit.names
    if choice.mode == "none":
        return []
    chosen = names if choice.names is None else list(dict.fromkeys(choice.names))
    if not set(chosen) <= set(names) or (choice.mode == "required" and not chosen):
        raise InvalidRequest("tool_choice must name one of the request's tools.", "tool_choice")
    if choice.mode == "auto" and 0 < len(chosen) < len(names):
        raise unsupported("tool_choice", "a subset of the tools can be enforced only when a call is required")
    return chosen


def _call_openers(dialect: Dialect) -> list[str]:
    if not (openers := dialect.bridge.renderer.call_openers):
        raise unsupported("tool_choice", "this model has no token that opens a call, so calls cannot be ruled out")
    return openers


def _call_closers(dialect: Dialect) -> list[int]:
    """A reply that may hold one call only ends where its first call does."""
    renderer = dialect.bridge.renderer
    if renderer.abilities.max_calls == 1:
        return []
    if renderer.call_closer is None:
        raise unsupported(dialect.parallel_field, "this model has no token that ends one call and no more")
    return renderer.encode(renderer.call_closer)
