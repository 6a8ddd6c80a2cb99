"""What a harness may decide about its reply. The trainer owns the distribution."""

from typing import Any

import msgspec
from msgspec import structs

from turnbridge.dialects.base import Dialect, without_nulls
from turnbridge.dialects.fields import ToolSet, unsupported
from turnbridge.engine.protocol import NO_SEED
from turnbridge.errors import InvalidRequest
from turnbridge.intake import invalid_request
from turnbridge.turn.plan import ReplyConstraint, TurnRequest, mix_seed
from turnbridge.wire.sampling import Sampling

_PREFERENCES = (
    *("temperature", "top_p", "top_k", "min_p", "seed"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
)
"""Harnesses send these out of habit. Without `harness_sampling` they are ignored."""
_DEMANDS = ("logit_bias", "min_tokens", "ignore_eos", "bad_words", "allowed_token_ids", "thinking_token_budget")
"""A harness that sends one of these relies on it. Without `harness_sampling` it is refused."""


def template_kwargs(dialect: Dialect) -> dict[str, Any]:
    """Thinking and effort reach only a template that reads them."""
    sent, options = dialect.options, dialect.rollout.options
    thinking = False if sent.effort == "none" else sent.thinking
    switches = without_nulls({"enable_thinking": thinking, "reasoning_effort": sent.effort})
    asked = {name: value for name, value in switches.items() if name in dialect.renderer.chat_template}
    asked |= dialect.sent.chat_template_kwargs
    own = options.template_kwargs or {}
    return own | asked if options.harness_sampling else asked | own


def overrides(dialect: Dialect, tools: ToolSet) -> TurnRequest:
    """A turn with the request's sampling and constraints. History matching fills in its parent and messages."""
    own, options, sent = dialect.rollout.options.sampling or Sampling(), dialect.options, dialect.sent
    asked, names = _distribution(dialect), _callable(dialect, tools)
    is_forced = options.choice.mode == "required"
    max_tokens = options.max_tokens and min(options.max_tokens, own.max_tokens or options.max_tokens)
    min_tokens, room = own.overridden_by(asked).min_tokens or 0, max_tokens or own.max_tokens or 2**31
    closers = _call_closers(dialect) if names and not is_forced and not options.parallel else []
    openers = _call_openers(dialect) if tools.setup.tools and not names else []
    stop_ids = [*options.stop_token_ids, *closers]
    sampling = structs.replace(
        asked,
        max_tokens=max_tokens,
        min_tokens=room if min_tokens > room else asked.min_tokens,
        stop=_joined(own.stops, [stop for stop in options.stops if stop]),
        stop_token_ids=_joined(own.stop_token_ids, stop_ids),
        bad_words=_joined(own.bad_words, [*(asked.bad_words or ()), *openers]),
        structured_outputs=None if is_forced else options.grammar,
        repetition_detection=sent.repetition_detection,
    )
    # vLLM bans every stop token until `min_tokens` is reached, so a harness's own stop tokens are bans too.
    known_stops = {*(own.stop_token_ids or ()), *dialect.renderer.stop_token_ids}
    bans_stops = min_tokens > 0 and not known_stops.issuperset(stop_ids)
    schema = None if is_forced else options.schema
    return TurnRequest(
        parent=None,
        messages=[],
        setup=tools.setup,
        sampling=sampling,
        stream=sent.stream,
        label=sent.model or None,
        speech=options.speech,
        is_from_harness=True,
        constraint=ReplyConstraint(names, options.parallel, schema) if is_forced or schema is not None else None,
        is_restricted=bans_stops or not set(own.bad_words or ()).issuperset(openers),
        keeps_stop_string=sent.include_stop_str_in_output,
        num_top_logprobs=options.top_logprobs,
        cache_salt=sent.cache_salt or None,
    )


def for_choice(sampling: Sampling, index: int) -> Sampling:
    """One seed would make all the choices alike."""
    if not index or sampling.seed in (None, NO_SEED):
        return sampling
    return structs.replace(sampling, seed=((sampling.seed or 0) + index) % 2**63)


def _distribution(dialect: Dialect) -> Sampling:
    sent, rollout = dialect.sent, dialect.rollout
    given = {key: getattr(sent, key) for key in (*_PREFERENCES, *_DEMANDS)}
    if given["thinking_token_budget"] == -1:  # vLLM's spelling of no budget
        given["thinking_token_budget"] = None
    if not rollout.options.harness_sampling:
        for key in _DEMANDS:
            if given[key] or (key == "thinking_token_budget" and given[key] == 0):
                raise unsupported(key, "the rollout does not set harness_sampling")
        return Sampling()
    try:
        asked = msgspec.convert(given, Sampling, str_keys=True)
    except msgspec.ValidationError as error:
        raise invalid_request(str(error)) from error
    if rollout.options.group is None or asked.seed is None or asked.seed == NO_SEED:
        return asked
    # A harness sends its one seed to every rollout of a group, which would make them copies of each other.
    own_seed = rollout.options.sampling and rollout.options.sampling.seed
    return structs.replace(asked, seed=mix_seed(asked.seed, f"{own_seed}/{rollout.seed_index}".encode()))


def _joined(own: list[Any] | None, asked: list[Any]) -> list[Any] | None:
    return list(dict.fromkeys([*(own or ()), *asked])) if asked else None


def _callable(dialect: Dialect, tools: ToolSet) -> list[str]:
    choice, names = dialect.options.choice, tools.names
    if choice.mode == "none":
        return []
    chosen = names if choice.names is None else list(dict.fromkeys(choice.names))
    if not set(chosen) <= set(names) or (choice.mode == "required" and not chosen):
        raise InvalidRequest("tool_choice must name one of the request's tools.", "tool_choice")
    if choice.mode == "auto" and 0 < len(chosen) < len(names):
        raise unsupported("tool_choice", "a subset of the tools can be enforced only when a call is required")
    return chosen


def _call_openers(dialect: Dialect) -> list[str]:
    if not (openers := dialect.renderer.call_openers):
        raise unsupported("tool_choice", "this model has no token that opens a call, so calls cannot be ruled out")
    return openers


def _call_closers(dialect: Dialect) -> list[int]:
    """A reply that may hold one call only ends where its first call does."""
    renderer = dialect.renderer
    if renderer.abilities.max_calls == 1:
        return []
    if renderer.call_closer is None:
        raise unsupported(dialect.parallel_field, "this model has no token that ends one call and no more")
    return renderer.encode(renderer.call_closer)
