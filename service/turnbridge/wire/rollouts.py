"""Requests and replies of the rollout routes."""

import sys
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from turnbridge.chat import Setup
from turnbridge.wire import doc
from turnbridge.wire.messages import AssistantMessage, ChatMessage
from turnbridge.wire.sampling import Positive, Sampling
from turnbridge.wire.speech import SpeechOptions, SpeechSummary
from turnbridge.wire.tokens import FinishReason, Fork, MediaSpan, ToolCallError, Usage, WeightVersion

Name = Annotated[str, Meta(min_length=1, max_length=1024)]
Label = Annotated[str, Meta(min_length=1, max_length=256)]
Order = Literal[
    "oldest",
    "newest",
    "finished",
    "reward",
    "reward_desc",
    "tokens",
    "tokens_desc",
    "sampled",
    "sampled_desc",
    "duration",
    "duration_desc",
]
Reward = Annotated[float, Meta(ge=-sys.float_info.max, le=sys.float_info.max)]
NumTokens = Annotated[int, Meta(ge=0, le=2**63 - 1)]
TopCount = Annotated[int, Meta(ge=0, le=256)]
CacheSalt = Annotated[str, Meta(max_length=128, pattern=r"^[^@/\\\x00]+$")]  # vLLM's own rule


Omitted = Literal["routed_experts", "tail"]

STREAM_INTERVAL = 256
"""Programs read most streams. Each piece costs CPU in vLLM, here and in the reader, however few tokens it has."""


class MediaWindow(Struct, frozen=True, forbid_unknown_fields=True):
    """When a turn would bring a branch above `max` media items, it starts a branch with only the newest `keep`."""

    keep: Positive
    max: Positive

    def __post_init__(self) -> None:
        if self.keep > self.max:
            raise ValueError("keep is above max")


class RolloutOptions(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    tools: Annotated[list[dict[str, Any]] | None, doc("In OpenAI's chat form.")] = None
    sampling: Sampling | None = None
    template_kwargs: Annotated[
        dict[str, Any] | None, doc("Variables for the chat template, such as `enable_thinking`.")
    ] = None
    metadata: dict[str, Any] | None = None
    adapter: Annotated[Name | None, doc("The name of a LoRA that the engine serves.")] = None
    cache_salt: CacheSalt | None = None
    priority: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    group: Annotated[
        Name | None, doc("Rollouts that share a prompt. They go to one engine, to share its prefix cache.")
    ] = None
    group_size: Annotated[Positive | None, doc("How many rollouts its group has.")] = None
    max_turns: Annotated[Positive | None, doc("The most delivered turns, over all branches.")] = None
    max_context_tokens: Annotated[Positive | None, doc("The most expanded tokens on a branch.")] = None
    earlier_reasoning: Annotated[
        Literal["keep", "template"] | None,
        doc("`template` drops earlier reasoning where the chat template does, by starting a new branch."),
    ] = None
    train_constrained: Annotated[
        bool | None, doc("Put replies that a grammar or a harness's ban shaped in the loss mask.")
    ] = None
    harness_sampling: Annotated[
        bool | None, doc("Let a harness's temperature, `top_p`, `top_k`, penalties and seed override the rollout's.")
    ] = None
    top_logprobs: Annotated[TopCount | None, doc("Keep the sampler's best ids and logprobs for each token.")] = None
    stream_interval: Annotated[
        Positive | None,
        doc(f"Tokens in each piece of a streamed reply, after the first. {STREAM_INTERVAL} by default."),
    ] = None
    media_window: MediaWindow | None = None
    speech: Annotated[SpeechOptions | None, doc("Speak every reply too.")] = None

    @property
    def setup(self) -> Setup:
        return Setup(self.tools or [], self.template_kwargs or {})


class RolloutCreated(Struct, frozen=True):
    id: str
    base_url: str
    anthropic_base_url: str
    api_key: Annotated[str, doc("Opens this rollout's `/v1` routes and nothing else. At `/v1` it names the rollout.")]


class TurnBody(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    parent: str | None
    messages: list[ChatMessage]
    sampling: Sampling | None = None
    stream: bool | None = None
    continue_final_message: Annotated[bool | None, doc("The reply continues the last assistant message.")] = None
    label: Annotated[Label | None, doc("What the turn is for, such as `main`. Exports filter on it.")] = None
    speech: Annotated[SpeechOptions | bool | None, doc("Speak the reply too. False silences the rollout's.")] = None
    omit: Annotated[
        list[Omitted] | None,
        doc("Left out of the reply, and still stored. Without `tail`, the arrays have only the sampled tokens."),
    ] = None


class FinishRequest(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    reward: float | None = None
    metadata: Annotated[dict[str, Any] | None, doc("Merged into the rollout's metadata, key by key.")] = None
    turn_rewards: Annotated[dict[str, float] | None, doc("By turn id. Merged with those given before.")] = None
    failed: Annotated[bool | None, doc("A failed rollout is left out of bulk exports.")] = None


class RolloutSummary(Struct, frozen=True):
    id: str
    created_at: float
    updated_at: float
    finished: bool
    reward: float | None
    group: str | None
    metadata: dict[str, Any]
    num_turns: int
    group_size: int | None
    failed: bool
    finished_at: Annotated[float | None, doc("When it was first finished.")]
    finish_order: Annotated[int | None, doc("Its cursor in `order=finished`. It grows, but not by one.")]
    num_tokens: Annotated[int, doc("Expanded tokens over all its turns. One that branches share counts once.")]
    num_sampled: int
    bytes: Annotated[int, doc("The stored size of its turns and media.")]
    weight_versions: Annotated[list[str], doc("Those that sampled it, in order of first use.")]
    num_cut: Annotated[int, doc("Turns whose reply ended for `length`.")]
    num_forks: Annotated[int, doc("Turns with a `fork`.")]
    num_bad_calls: Annotated[int, doc("Turns with `tool_call_errors`.")]


class RolloutPage(Struct, frozen=True, omit_defaults=True):
    rollouts: list[RolloutSummary]
    next: Annotated[str | None, doc("Pass it as `after` to get the next page.")]
    cursors: Annotated[list[str], doc("If asked for: the `after` that goes on from each rollout.")] = []


class Deleted(Struct, frozen=True):
    deleted: int


class TurnSummary(Struct, frozen=True, kw_only=True):
    """A turn without its token arrays. Its `messages` hold `sha256:HASH` in place of each file."""

    id: str
    parent: str | None
    other_parents: list[str] = []
    label: str | None = None
    reward: float | None = None
    created_at: float
    start: int
    messages: list[ChatMessage]
    message: AssistantMessage
    finish_reason: FinishReason
    stop_reason: int | str | None
    sampling: Sampling
    constrained: bool = False
    restarts: int = 0
    model: str | None = None
    adapter: str | None = None
    usage: Usage
    fork: Fork | None
    tool_call_errors: list[ToolCallError]
    media: list[MediaSpan]
    weight_versions: list[WeightVersion]
    speech: SpeechSummary | None = None
    delivered: Annotated[bool, doc("False while nobody has seen the reply, which keeps the turn out of exports.")]


class RolloutTree(RolloutSummary, frozen=True):
    base_url: str
    anthropic_base_url: str
    api_key: str
    options: RolloutOptions
    turns: list[TurnSummary]
    damaged_turns: Annotated[list[str], doc("Turns left out because their stored bytes are damaged.")] = []


class Health(Struct, frozen=True):
    status: Literal["ok", "ready"]


class ErrorDetail(Struct, frozen=True):
    code: str
    message: str
    param: str | None


class ErrorBody(Struct, frozen=True):
    error: ErrorDetail


class Filters(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """A rollout must match all that are given."""

    id: Annotated[list[str], Meta(max_length=1000), doc("Any of these rollouts.")] = []
    group: str | None = None
    finished: bool | None = None
    failed: bool | None = None
    cut: Annotated[bool | None, doc("Whether any of its replies ended for `length`.")] = None
    forked: Annotated[bool | None, doc("Whether any of its turns has a `fork`.")] = None
    bad_call: Annotated[bool | None, doc("Whether any of its turns has `tool_call_errors`.")] = None
    min_reward: Reward | None = None
    max_reward: Reward | None = None
    min_tokens: NumTokens | None = None
    max_tokens: NumTokens | None = None
    min_sampled: NumTokens | None = None
    max_sampled: NumTokens | None = None
    weight_version: Annotated[str | None, doc("Sampled by these weights, wholly or in part.")] = None
    min_version: Annotated[
        Annotated[int, Meta(gt=-(2**63), le=2**63 - 1)] | None,
        doc("Sampled by no older weights. A version that is no whole number counts as 0."),
    ] = None
    metadata: Annotated[
        dict[str, str],
        Meta(max_length=32),
        doc("Written `metadata.KEY=VALUE`. Any value but a string is written as JSON."),
    ] = {}


class ListQuery(Filters, frozen=True):
    limit: Annotated[int, Meta(ge=1, le=1000)] = 100
    after: Annotated[str, Meta(pattern=r"^([0-9]{1,18}|(inf|[-0-9.e]{1,32})_[0-9]{1,18})$")] | None = None
    order: Order = "oldest"
    cursors: Annotated[bool, doc("Give a cursor for each rollout, to merge the lists of several replicas.")] = False
    wait: Annotated[
        float, Meta(ge=0, le=600), doc("With `order=finished`: the seconds to hold an empty page open.")
    ] = 0


Labels = Annotated[list[Name], doc("Train only on turns with one of these labels.")]
Abandoned = Annotated[bool | None, doc("False leaves out the replies that were thrown away, and true all others.")]


class SamplesQuery(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    leaf: list[str] = []
    label: Labels = []
    abandoned: Abandoned = None
    messages: bool = False
    media: Literal["inline", "table"] = "inline"
    routed_experts: bool = True


class BulkSamplesQuery(Filters, frozen=True):
    label: Labels = []
    abandoned: Abandoned = None
    messages: bool = False
    media: Literal["inline", "table"] = "inline"
    routed_experts: bool = True


SampleOptions = SamplesQuery | BulkSamplesQuery
