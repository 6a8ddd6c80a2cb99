"""What a caller requests of a turn, and the plan that follows from it. What cannot be served exactly is refused."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

from blake3 import blake3
from msgspec import Struct, structs

from turnbridge.chat import Message, Setup
from turnbridge.engine.protocol import LEAST_TEMPERATURE, NO_SEED, EngineInfo
from turnbridge.errors import BudgetExceeded, ContextLengthExceeded, InvalidRequest, UnsupportedContent
from turnbridge.history.match import Match
from turnbridge.media import MediaFile
from turnbridge.render import Renderer
from turnbridge.render.types import Tail
from turnbridge.rollout.records import TurnRecord
from turnbridge.rollout.tree import Branch, Digest, Rebuilt
from turnbridge.wire.arrays import Buffer, Ints
from turnbridge.wire.rollouts import Omitted, RolloutOptions
from turnbridge.wire.sampling import Sampling
from turnbridge.wire.speech import Speech, SpeechOptions
from turnbridge.wire.tokens import Fork

_GRAMMARS = ("json", "regex", "choice", "grammar", "json_object", "structural_tag")
_SCAFFOLDING_CHARS = 64


class ReplyConstraint(Struct, frozen=True):
    """The reply must call one of these tools, or else be JSON that fits `schema`, if there is one.

    It becomes a grammar only once the tail is rendered, because the tail says whether the reply starts in reasoning.
    """

    names: list[str]
    parallel: bool
    schema: dict[str, Any] | None = None


class TurnRequest(Struct, frozen=True, kw_only=True):
    """The native route and every dialect are translated into this."""

    parent: str | None
    messages: list[Message]
    files: dict[str, MediaFile] = {}
    """The tail's files, by hash. Those that the rollout has already may be left out."""
    setup: Setup
    """Used for a root only."""
    sampling: Sampling
    """Overrides the rollout's, key by key."""
    stream: bool = False
    omit: Sequence[Omitted] = ()
    label: str | None = None
    speech: SpeechOptions | bool | None = None
    """Overrides the rollout's, key by key. False silences it."""
    continues: bool = False
    """Whether the reply continues the last assistant message."""
    prefill: Message | None = None
    extends_reply: bool = False
    """`turn/prefill.py` sets these two, which the turn's record keeps."""
    rebuilt: Rebuilt | None = None
    trace: dict[str, str] = {}
    key: str | None = None
    """With an `Idempotency-Key` the turn happens once, and runs on when its caller leaves."""
    fingerprint: bytes | None = None
    """A hash that tells a retry from another request. A key needs one."""

    # The rest comes from harness routes only.
    is_from_harness: bool = False
    attempt: int = 0
    """The SDK's retry count."""
    digests: list[Digest] | None = None
    """The tail's, after the setup's for a root."""
    match: Match | None = None
    fork: Fork | None = None
    other_parents: tuple[str, ...] = ()
    constraint: ReplyConstraint | None = None
    is_restricted: bool = False
    """Whether `sampling` bans tokens that the trainer did not ask to ban."""
    keeps_stop_string: bool = False
    num_top_logprobs: int = 0
    cache_salt: str | None = None

    @property
    def text_size(self) -> int:
        """About how many characters the template makes of the tail."""
        size = 0
        for message in self.messages:
            size += len(message.text) + len(message.reasoning or "") + len(message.name or "")
            size += sum(len(call.name) + len(call.arguments) for call in message.calls)
            size += _SCAFFOLDING_CHARS * (1 + len(message.parts) + len(message.calls))
        return size

    @property
    def size(self) -> int:
        return self.text_size + sum(len(file.data) for file in self.files.values())


class Prompt(Struct, frozen=True):
    """A turn's checked, expanded prompt, and the name of the model or LoRA that it was given to."""

    model: str
    history: Buffer
    """The parent branch's ids, as a run of JSON."""
    tail: list[int] | Ints
    num_tokens: int


class StoredTurn(Struct, frozen=True):
    """What a turn's reply is made from. The record has its routing's data only if that is small."""

    record: TurnRecord
    speech: Speech | None = None

    @property
    def lacks_routing(self) -> bool:
        rows = self.record.tokens.rows
        return rows is not None and len(rows.data) < rows.num_bytes


class SpecialTokens(Struct, frozen=True):
    stop_ids: list[int]
    placeholders: list[str]
    placeholder_ids: frozenset[int]
    media_types: Mapping[int, int]
    """The ids that take media embeddings, with their `mm_token_type_ids` value."""

    @classmethod
    def of(cls, renderer: Renderer) -> Self:
        return cls(
            renderer.stop_token_ids, renderer.banned_words, renderer.placeholder_ids, renderer.mm_token_type_id_map
        )


class Plan(Struct, frozen=True, kw_only=True):
    branch: Branch
    tail: Tail
    sampling: Sampling
    special: SpecialTokens
    engine: EngineInfo
    budget: int | None = None
    """The rollout's `max_context_tokens`."""
    budget_is_context: bool = False
    """A harness summarises its history when it is told that the context is full, and gives up on any other error."""
    bans_phrases: bool = False
    """Whether any of `bad_words` is more than one token."""
    num_top_logprobs: int = 0
    speech: SpeechOptions | None = None

    def max_tokens(self, num_prompt: int) -> int:
        """How long a reply may be after this many expanded tokens."""
        limit = min(self.engine.context_length, self.budget or self.engine.context_length)
        if num_prompt < limit:
            return min(limit - num_prompt, self.sampling.max_tokens or limit)
        if limit == self.budget and not self.budget_is_context:
            raise BudgetExceeded(
                f"The prompt has {num_prompt} tokens, which leaves no room in max_context_tokens ({limit}).", "messages"
            )
        raise ContextLengthExceeded(
            f"This model's maximum context length is {limit} tokens, and the prompt has {num_prompt}.", "messages"
        )

    @property
    def prefilled_ids(self) -> list[int]:
        """The end of the prompt that is already part of the reply's message."""
        own, count = self.tail.token_ids, self.tail.num_prefilled
        return self.branch.last_ids(max(count - len(own), 0)) + own[max(len(own) - count, 0) :]

    @property
    def can_resume(self) -> bool:
        """Resuming moves the sampled tokens into the prompt, where these options of vLLM no longer see them."""
        sampling = self.sampling
        return not (
            sampling.structured_outputs
            or sampling.presence_penalty
            or sampling.frequency_penalty
            or sampling.repetition_detection
            or sampling.thinking_token_budget is not None
            or self.bans_phrases
            or self.speech  # the talker speaks only what is sampled in the same call
        )


def mix_seed(seed: int, salt: bytes) -> int:
    return int.from_bytes(blake3(b"%d:%s" % (seed, salt)).digest(8)) >> 1


def check_sampling(sampling: Sampling, engine: EngineInfo | None) -> None:
    """The rules between keys, and the engine's limits if it has been reached."""
    if (sampling.min_tokens or 0) > (sampling.max_tokens or 2**31):
        raise InvalidRequest("min_tokens is above max_tokens.", "sampling.min_tokens")
    grammar = sampling.structured_outputs
    if grammar and sum(getattr(grammar, kind) is not None for kind in _GRAMMARS) != 1:
        raise InvalidRequest(f"Give exactly one of {', '.join(_GRAMMARS)}.", "sampling.structured_outputs")
    if engine and engine.max_stop_strings is not None and len(set(sampling.stops)) > engine.max_stop_strings:
        raise InvalidRequest(
            f"There are {len(set(sampling.stops))} stop strings, with the rollout's own, and the engine takes at most "
            f"{engine.max_stop_strings}. Start vLLM with a higher VLLM_MAX_STOP_STRINGS.",
            "sampling.stop",
        )


def check_modalities(branch: Branch, tail: Tail, engine: EngineInfo) -> None:
    """Refuses media, new or on the branch, of a modality that failed its trial on this engine."""
    if engine.media_off:
        new = [(each.attachment.modality, each.attachment.origin) for each in tail.placeholders]
        for modality, origin in (*new, *((item.modality, "parent") for item in branch.media)):
            if modality in engine.media_off:
                raise UnsupportedContent(engine.why_off(modality), origin or "messages")


def resolve_sampling(
    request: TurnRequest, options: RolloutOptions, seed_salt: bytes, engine: EngineInfo, *, accept_raw: bool
) -> Sampling:
    """The sampling that this engine will really use. `seed_salt` sets this turn apart from others with its seed."""
    own = options.sampling or Sampling()
    sampling = own.overridden_by(request.sampling)
    check_sampling(sampling, engine)
    seed = None if sampling.seed == NO_SEED else sampling.seed
    if seed is not None and request.sampling.seed is None:
        seed = mix_seed(seed, seed_salt)
    temperature = 1.0 if sampling.temperature is None else sampling.temperature
    sampling = structs.replace(sampling, seed=seed, temperature=temperature and max(temperature, LEAST_TEMPERATURE))
    if engine.has_sampling_mask and not (temperature and (sampling.top_k or 0) > 0):
        raise InvalidRequest(
            "The engine runs with --return-sampling-mask, which needs top_k above 0 and temperature above 0.",
            "sampling.top_k" if temperature else "sampling.temperature",
        )
    if engine.logprobs_mode == "raw_logprobs" and not accept_raw:
        # A harness's ban changes the true logprobs too, but that does no harm in a reply that is out of the loss.
        is_untrained = request.is_restricted and not options.train_constrained
        if keys := (structs.replace(sampling, bad_words=own.bad_words) if is_untrained else sampling).shaping_keys:
            raise InvalidRequest(
                f"The engine returns raw logprobs, which ignore {keys[0]}. Start vLLM with --logprobs-mode "
                "processed_logprobs, or turnbridge with --logprobs-mode raw_logprobs to accept them.",
                f"sampling.{keys[0]}",
            )
    return sampling
