"""What the engine said about stored samples when it saw them again."""

from typing import Annotated

from msgspec import Struct

from turnbridge.wire import doc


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
    position: Annotated[int, doc("Where the largest is.")]


class RoutingAgreement(Struct, frozen=True):
    """Experts are compared as sets."""

    num_rows: int
    rows: Annotated[float, doc("The share of rows that agree in every layer.")]
    layers: Annotated[float, doc("The share that agree, with each layer of each row counted by itself.")]


class SampleAudit(Struct, frozen=True, kw_only=True):
    leaf: str
    num_tokens: int
    num_sampled: int
    sampled_versions: list[str]
    engine_version: Annotated[str | None, doc("The weights that the engine has now. Null where it does not say.")]
    mismatch: Annotated[TokenMismatch | None, doc("Null when the tokens match. Otherwise nothing else is compared.")]
    logprobs: Annotated[LogprobGap | None, doc("Over the tokens that the engine's present weights sampled.")] = None
    stale_logprobs: Annotated[
        LogprobGap | None, doc("Over the tokens that other weights sampled, where a gap is expected.")
    ] = None
    unscored: Annotated[
        dict[str, int],
        doc("How many sampled tokens were left out, by the reason, such as a sampling option."),
    ] = {}
    routing: RoutingAgreement | None = None


class Audit(Struct, frozen=True):
    rollout: str
    samples: list[SampleAudit]

    @property
    def tokens_match(self) -> bool:
        return all(sample.mismatch is None for sample in self.samples)
