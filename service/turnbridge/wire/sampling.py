"""Sampling options, under vLLM's names."""

from typing import Annotated, Any, Self

from msgspec import Meta, Struct, structs

Int32 = Annotated[int, Meta(ge=0, lt=2**31)]
Positive = Annotated[int, Meta(ge=1, lt=2**31)]
Word = Annotated[str, Meta(min_length=1, max_length=4096)]
TokenKey = Annotated[str, Meta(pattern=r"^[0-9]{1,9}$")]
Penalty = Annotated[float, Meta(ge=-2, le=2)]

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


class StructuredOutputs(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """A grammar that the reply must follow. Give exactly one of the first six."""

    json: str | dict[str, Any] | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    structural_tag: str | None = None
    disable_any_whitespace: bool | None = None
    disable_additional_properties: bool | None = None
    whitespace_pattern: str | None = None


class RepetitionDetection(Struct, frozen=True, forbid_unknown_fields=True):
    max_pattern_size: Int32 = 0
    min_pattern_size: Int32 = 0
    min_count: Int32 = 0


class Sampling(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """A null or absent key is not set. The defaults are temperature 1 with no truncation or penalty."""

    max_tokens: Positive | None = None
    min_tokens: Int32 | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=-1, lt=2**31)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: Annotated[float, Meta(gt=0)] | None = None
    stop: Word | list[Word] | None = None
    stop_token_ids: list[Int32] | None = None
    ignore_eos: bool | None = None
    bad_words: list[Word] | None = None
    logit_bias: dict[TokenKey, float] | None = None
    allowed_token_ids: list[Int32] | None = None
    structured_outputs: StructuredOutputs | None = None
    thinking_token_budget: Int32 | None = None
    repetition_detection: RepetitionDetection | None = None

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []

    @property
    def shaping_keys(self) -> list[str]:
        """The options that change the logits, and so make processed logprobs differ from raw ones."""
        ignored = _TRUNCATING if self.temperature == 0 else ()  # greedy sampling truncates nothing
        given = self.given.items()
        return [key for key, value in given if value not in _NEUTRAL.get(key, [value]) and key not in ignored]

    @property
    def given(self) -> dict[str, Any]:
        return {key: value for key, value in structs.asdict(self).items() if value is not None}

    def overridden_by(self, other: "Sampling") -> Self:
        return structs.replace(self, **other.given)
