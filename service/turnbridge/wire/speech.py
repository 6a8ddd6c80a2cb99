"""A spoken reply: what a caller asks for, and what the talker made."""

from typing import Annotated, Literal

import pybase64
from msgspec import Meta, Struct

from turnbridge.wire import doc
from turnbridge.wire.arrays import Floats, IntRows, Ints
from turnbridge.wire.sampling import Int32, Positive

Voice = Annotated[str, Meta(min_length=1, max_length=256)]


class SpeechSampling(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """How the talker samples its first codebook. The defaults are temperature 1 with no truncation or penalty."""

    max_tokens: Positive | None = None
    min_tokens: Int32 | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=-1, lt=2**31)] | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None


class SpeechOptions(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    voice: Annotated[Voice | None, doc("One of the model's speakers. By default, the engine's own default.")] = None
    sampling: SpeechSampling | None = None


class SpeechSummary(Struct, frozen=True, kw_only=True):
    voice: str
    sampling: Annotated[SpeechSampling, doc("What the talker really used.")]
    finish_reason: Literal["stop", "length"]
    seconds: float
    hash: Annotated[str, doc("The SHA-256 of the WAV file.")]


class Speech(SpeechSummary, frozen=True, kw_only=True):
    turn: Annotated[str, doc("The turn whose reply it speaks.")]
    token_ids: Annotated[Ints, doc("What the talker sampled: each frame's first code, then one token with no frame.")]
    logprobs: Annotated[Floats, doc("One for each of `token_ids`, under `sampling`.")]
    codes: Annotated[IntRows, doc("`[frames, codebooks]`. Its first column is `token_ids` without the last.")]
    url: Annotated[str | None, doc("The WAV file's data URL: mono, 16 bits. Null with `media=table`.")]

    @property
    def wav(self) -> bytes:
        assert self.url is not None
        return pybase64.b64decode(self.url.partition(",")[2], validate=True)
