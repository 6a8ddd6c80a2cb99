"""Which tokens a request gets: the reply that the model means to give, cut by the request's stop rules."""

import collections
import itertools
import random
import re

import msgspec
from tokenizers.decoders import DecodeStream

from tests.support.fake_engine.faults import Refusal


class Params(msgspec.Struct):
    """The sampling parameters that the fake acts on. Like vLLM, it ignores keys that it does not know."""

    max_tokens: int | None = None
    min_tokens: int = 0
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int | None = None
    stop: list[str] | str | None = None
    stop_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    routed_experts_prompt_start: int = 0
    logit_bias: dict | None = None
    structured_outputs: dict | None = None
    stream_interval: int | None = None

    def __post_init__(self):
        self.stop = [self.stop] if isinstance(self.stop, str) else self.stop or []
        if self.temperature < 0:
            raise Refusal(f"temperature must be non-negative, got {self.temperature}.", param="temperature")
        if not 0 < self.top_p <= 1:
            raise Refusal(f"top_p must be in (0, 1], got {self.top_p}.", param="top_p")
        if self.max_tokens is not None and self.max_tokens < 1:
            raise Refusal(f"max_tokens must be at least 1, got {self.max_tokens}.", param="max_tokens")
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            limit = f"max_tokens={self.max_tokens}"
            raise Refusal(f"min_tokens must be less than or equal to {limit}, got {self.min_tokens}.")
        if self.stream_interval is not None and self.stream_interval < 1:
            raise Refusal(f"stream_interval must be at least 1, got {self.stream_interval}.", param="stream_interval")
        if "" in self.stop:
            raise Refusal("stop cannot contain an empty string.")

    @property
    def forced_ids(self):
        """The ids of a grammar such as `root ::= Token(1) Token(2)`. Other grammars have no effect."""
        grammar = (self.structured_outputs or {}).get("grammar") or ""
        return [int(token_id) for token_id in re.findall(r"Token\((\d+)\)", grammar)]


class Completion(msgspec.Struct, frozen=True):
    token_ids: list[int]
    finish_reason: str
    stop_reason: int | str | None = None


class _Unfinished(msgspec.Struct, frozen=True, eq=False):
    prompt: list[int]
    media: list
    sampled: list[int]
    reply: list[int]
    least: int  # how many of the sampled tokens a request must repeat to go on with this reply


class Sampler:
    def __init__(self, checkpoint, options):
        self._checkpoint, self._options = checkpoint, options
        self._random = random.Random(options.seed)
        self._unfinished = collections.deque(maxlen=4096)
        self.script = collections.deque()

    def suspend(self, prompt, sampled, reply, *, delivered):
        """Keep a reply for the request that goes on from `sampled`, or from any part of it if it was not delivered."""
        least = len(sampled) if delivered else 0
        self._unfinished.append(_Unfinished(prompt.token_ids, prompt.media, sampled, reply, least))

    def resume(self, prompt):
        """The rest of the suspended reply that this prompt continues, or None."""
        token_ids = prompt.token_ids
        for old in self._unfinished:
            done = len(token_ids) - len(old.prompt)
            fits = old.least <= done <= len(old.sampled) and prompt.media == old.media
            if (
                fits
                and token_ids[len(old.prompt) :] == old.sampled[:done]
                and token_ids[: len(old.prompt)] == old.prompt
            ):
                self._unfinished.remove(old)
                return old.reply[done:]
        return None

    def new_reply(self, exchange, params, respond):
        reply = params.forced_ids or (self.script.popleft() if self.script else respond and respond(exchange))
        if reply is None and (
            favourites := [token for token, bias in (params.logit_bias or {}).items() if bias >= 100]
        ):
            reply = [int(favourites[0])] * (params.max_tokens or self._options.max_model_len)
        if reply is None:
            source = self._random if params.seed is None else random.Random(f"{params.seed} {len(exchange.prompt)}")
            reply = source.choices(self._checkpoint.word_ids, k=self._options.reply_tokens - 1)
        token_ids = self._checkpoint.encode(reply) if isinstance(reply, str) else list(reply)
        stop_id = self._options.stop_token_id or self._checkpoint.stop_ids[0]
        return token_ids if token_ids[-1:] == [stop_id] else [*token_ids, stop_id]

    def complete(self, reply, params, num_prompt_tokens):
        """Apply the stop rules in vLLM's order. A token that may not be sampled gives way to a word."""
        checkpoint = self._checkpoint
        stop_ids = set(params.stop_token_ids or [])
        if not params.ignore_eos:
            stop_ids |= {checkpoint.eos_id, *checkpoint.stop_ids}
        bad_words = params.bad_words or [] if self._options.obey_bad_words else []
        banned = {ids[0] for ids in map(checkpoint.encode, bad_words) if len(ids) == 1}
        room = self._options.max_model_len - num_prompt_tokens
        stop_strings = _StopStrings(checkpoint.tokenizer, params) if params.stop else None
        # Past its end a reply tries to stop at every step, for a request that would not let it stop sooner.
        wanted = itertools.chain(reply, itertools.repeat(self._options.stop_token_id or checkpoint.stop_ids[0]))
        token_ids = []
        for token_id in itertools.islice(wanted, min(params.max_tokens or room, room)):
            early = len(token_ids) < params.min_tokens
            spent = params.ignore_eos and len(token_ids) >= len(reply)
            if token_id in banned or spent or (early and token_id in stop_ids):
                token_id = checkpoint.word_ids[(num_prompt_tokens + len(token_ids)) % len(checkpoint.word_ids)]
            token_ids.append(token_id)
            if token_id in stop_ids:
                return Completion(token_ids, "stop", None if token_id == checkpoint.eos_id else token_id)
            if stop_strings and (found := stop_strings.feed(token_id)) and not early:
                return Completion(token_ids, "stop", found)
        return Completion(token_ids, "length")


class _StopStrings:
    def __init__(self, tokenizer, params):
        self._tokenizer, self._stops = tokenizer, params.stop
        self._stream = DecodeStream(skip_special_tokens=params.skip_special_tokens)
        self._text = ""

    def feed(self, token_id):
        """The stop string that ends first in the text which this token adds, if any does."""
        seen = len(self._text)
        self._text += self._stream.step(self._tokenizer, token_id) or ""
        starts = {stop: self._text.find(stop, max(seen + 1 - len(stop), 0)) for stop in self._stops}
        ends = {stop: start + len(stop) for stop, start in starts.items() if start >= 0}
        return min(ends, key=ends.get, default=None)
