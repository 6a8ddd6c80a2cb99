"""Requests and replies of the rollout routes."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from turnbridge.chat import Setup
from turnbridge.wire.messages import AssistantMessage, ChatMessage
from turnbridge.wire.sampling import Positive, Sampling
from turnbridge.wire.tokens import FinishReason, Fork, MediaSpan, ToolCallError, Usage, WeightVersion

Name = Annotated[str, Meta(min_length=1, max_length=1024)]
CacheSalt = Annotated[str, Meta(max_length=128, pattern=r"^[^@/\\\x00]+$")]  # vLLM's own rule


class RolloutOptions(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    tools: list[dict[str, Any]] | None = None
    """In OpenAI's chat form."""
    sampling: Sampling | None = None
    template_kwargs: dict[str, Any] | None = None
    """Variables for the chat template, such as `enable_thinking`."""
    metadata: dict[str, Any] | None = None
    adapter: Name | None = None
    """The name of a LoRA that the engine serves."""
    cache_salt: CacheSalt | None = None
    priority: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    group: Name | None = None
    """Rollouts that share a prompt. They go to one replica and one rank, to share its prefix cache."""
    max_turns: Positive | None = None
    """The most turns, over all branches."""
    max_context_tokens: Positive | None = None
    """The most expanded tokens on a branch."""
    earlier_reasoning: Literal["keep", "template"] | None = None
    """`template` drops earlier reasoning where the chat template does, by starting a new branch."""
    train_constrained: bool | None = None
    """Put replies that were sampled under a grammar in the loss mask."""
    harness_sampling: bool | None = None
    """Let a harness's temperature, `top_p`, `top_k`, penalties and seed override the rollout's."""

    @property
    def setup(self) -> Setup:
        return Setup(self.tools or [], self.template_kwargs or {})


class RolloutCreated(Struct, frozen=True):
    id: str
    base_url: str
    anthropic_base_url: str
    api_key: str
    """Opens this rollout's `/v1` routes and nothing else."""


class TurnRequest(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    parent: str | None
    messages: list[ChatMessage]
    sampling: Sampling | None = None
    stream: bool | None = None


class FinishRequest(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    reward: float | None = None
    metadata: dict[str, Any] | None = None
    """Merged into the rollout's metadata, key by key."""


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
    next: str | None
    """Pass it as `after` to get the next page."""


class TurnSummary(Struct, frozen=True):
    """A turn without its token arrays. Its `messages` hold `sha256:HASH` in place of each file."""

    id: str
    parent: str | None
    created_at: float
    start: int
    messages: list[ChatMessage]
    message: AssistantMessage
    finish_reason: FinishReason
    stop_reason: int | str | None
    sampling: Sampling
    usage: Usage
    fork: Fork | None
    tool_call_errors: list[ToolCallError]
    media: list[MediaSpan]
    weight_versions: list[WeightVersion]
    delivered: bool
    """False while nobody has seen the reply, which keeps the turn out of exports."""


class RolloutTree(RolloutSummary, frozen=True):
    base_url: str
    anthropic_base_url: str
    api_key: str
    options: RolloutOptions
    turns: list[TurnSummary]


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
    metadata: Annotated[dict[str, str], Meta(max_length=32)] = {}
    """Written `metadata.KEY=VALUE`. A value that is not a string is matched by its JSON text."""


class SamplesQuery(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    leaf: list[str] = []
    messages: bool = False
    media: Literal["inline", "table"] = "inline"
    routed_experts: bool = True
