"""Requests and replies of the rollout routes."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from turnbridge.chat import Setup
from turnbridge.wire import doc
from turnbridge.wire.messages import AssistantMessage, ChatMessage
from turnbridge.wire.sampling import Positive, Sampling
from turnbridge.wire.tokens import FinishReason, Fork, MediaSpan, ToolCallError, Usage, WeightVersion

Name = Annotated[str, Meta(min_length=1, max_length=1024)]
CacheSalt = Annotated[str, Meta(max_length=128, pattern=r"^[^@/\\\x00]+$")]  # vLLM's own rule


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
    max_turns: Annotated[Positive | None, doc("The most turns, over all branches.")] = None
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

    @property
    def setup(self) -> Setup:
        return Setup(self.tools or [], self.template_kwargs or {})


class RolloutCreated(Struct, frozen=True):
    id: str
    base_url: str
    anthropic_base_url: str
    api_key: Annotated[str, doc("Opens this rollout's `/v1` routes and nothing else.")]


class TurnBody(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    parent: str | None
    messages: list[ChatMessage]
    sampling: Sampling | None = None
    stream: bool | None = None


class FinishRequest(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    reward: float | None = None
    metadata: Annotated[dict[str, Any] | None, doc("Merged into the rollout's metadata, key by key.")] = None


class RolloutSummary(Struct, frozen=True):
    id: str
    created_at: float
    updated_at: float
    finished: bool
    reward: float | None
    group: str | None
    metadata: dict[str, Any]
    num_turns: int


class RolloutPage(Struct, frozen=True):
    rollouts: list[RolloutSummary]
    next: Annotated[str | None, doc("Pass it as `after` to get the next page.")]


class TurnSummary(Struct, frozen=True, kw_only=True):
    """A turn without its token arrays. Its `messages` hold `sha256:HASH` in place of each file."""

    id: str
    parent: str | None
    other_parents: list[str] = []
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


class ListQuery(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    limit: Annotated[int, Meta(ge=1, le=1000)] = 100
    after: Annotated[str, Meta(pattern=r"^[0-9]{1,18}$")] | None = None
    order: Literal["oldest", "newest"] = "oldest"
    group: str | None = None
    finished: bool | None = None
    metadata: Annotated[
        dict[str, str],
        Meta(max_length=32),
        doc("Written `metadata.KEY=VALUE`. Any value but a string is written as JSON."),
    ] = {}


class SamplesQuery(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    leaf: list[str] = []
    messages: bool = False
    media: Literal["inline", "table"] = "inline"
    routed_experts: bool = True
