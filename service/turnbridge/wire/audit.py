"""What the engine said about stored samples when it saw them again."""

from msgspec import Struct


class AuditQuery(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    leaf: list[str] = []


class TokenMismatch(Struct, frozen=True):
    """The first position at which the engine's expanded prompt differs. An id is null past the end of its list."""

    position: int
    turn: str
    stored: int | None
    engine: int | None


class LogprobGap(Struct, frozen=True):
    """The absolute differences between the stored logprobs of sampled tokens and the engine's."""

    num_tokens: int
    mean: float
    max: float
    position: int
    """Where the largest is."""


class RoutingAgreement(Struct, frozen=True):
    """Experts are compared as sets."""

    num_rows: int
    rows: float
    """The share of rows that agree in every layer."""
    layers: float
    """The share that agree, with each layer of each row counted by itself."""


class SampleAudit(Struct, frozen=True, kw_only=True):
    leaf: str
    num_tokens: int
    num_sampled: int
    sampled_versions: list[str]
    engine_version: str | None
    """The weights that the engine has now. Null where it does not say."""
    mismatch: TokenMismatch | None
    """Null when the tokens match. Otherwise nothing else is compared."""
    logprobs: LogprobGap | None = None
    """Over the tokens that the engine's present weights sampled."""
    stale_logprobs: LogprobGap | None = None
    """Over the tokens that other weights sampled, where a gap is expected."""
    unscored: dict[str, int] = {}
    """How many sampled tokens were left out, by the reason, such as the sampling options that shaped their logprobs."""
    routing: RoutingAgreement | None = None


class Audit(Struct, frozen=True):
    rollout: str
    samples: list[SampleAudit]

    @property
    def tokens_match(self) -> bool:
        return all(sample.mismatch is None for sample in self.samples)
