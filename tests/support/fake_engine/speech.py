"""The talker, as the speech plug-in shows it. Its speech depends on the reply's text and the voice alone."""

import io
import itertools
import wave
from typing import Annotated

import msgspec
import numpy as np
from msgspec import Meta

from tests.support.fake_engine import values
from tests.support.fake_engine.faults import Refusal

TALKER = {
    "voices": ["ethan", "chelsie", "aiden"],
    "max_tokens": 13,
    "stop_token_id": 2150,
    "num_codebooks": 16,
    "codebook_size": 2048,
    "sample_rate": 24_000,
    "samples_per_frame": 1920,
}
_CONTEXT_LENGTH, _CUT_SAMPLES = 1024, 555


class _Sampling(msgspec.Struct, forbid_unknown_fields=True):
    max_tokens: Annotated[int, Meta(ge=1)] = TALKER["max_tokens"]
    min_tokens: Annotated[int, Meta(ge=0)] = 0
    temperature: Annotated[float, Meta(ge=0, le=2)] = 1.0
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    top_k: Annotated[int, Meta(ge=-1)] = 0
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] = 1.0
    seed: int | None = None


class _Speech(msgspec.Struct, forbid_unknown_fields=True):
    voice: str = TALKER["voices"][0]
    sampling_params: _Sampling = msgspec.field(default_factory=_Sampling)


def _require(condition, why):
    if not condition:
        raise Refusal(f"The talker cannot speak {why}.", param="speech")


def read_speech(request, prompt, checkpoint):
    """The request's `speech`, unless the plug-in would refuse it."""
    try:
        speech = msgspec.convert(request["speech"], _Speech)
    except msgspec.ValidationError as error:
        raise Refusal(f"bad speech: {error}") from error
    (start,), (system,), (user,), (assistant,) = map(checkpoint.encode, ["<|im_start|>", "system", "user", "assistant"])
    starts = [at for at, token in enumerate(prompt) if token == start]
    for at in starts:
        _require({*prompt[at + 1 : at + 2]} & {system, user, assistant}, f"after <|im_start|> at position {at}")
    _require(prompt[-3:-1] == [start, assistant], "after a prompt that does not end in <|im_start|>assistant")
    heard = sum(end - at for at, end in itertools.pairwise(starts) if prompt[at + 1] == user)
    _require(heard + 9 < _CONTEXT_LENGTH, f"after {heard + 9} tokens of user messages")
    params, sampling = request["sampling_params"], speech.sampling_params
    _require(params.get("n", 1) == 1, "more than one reply for a request")
    _require(not params.get("stop"), "a reply with stop strings")
    _require(speech.voice.lower() in TALKER["voices"], f"in the voice {speech.voice!r}")
    _require(sampling.min_tokens <= sampling.max_tokens, "with min_tokens above max_tokens")
    return speech


def speak(speech, completion):
    """One frame for each token of the text, and then the stop token, within the limits that were asked for."""
    sampling, spoken = speech.sampling_params, max(len(completion) - 1, speech.sampling_params.min_tokens)
    has_stopped, num_frames = spoken < sampling.max_tokens, min(spoken, sampling.max_tokens - 1)
    random = np.random.default_rng([TALKER["voices"].index(speech.voice.lower()), *completion])
    codes = random.integers(TALKER["codebook_size"], size=(num_frames + 1, TALKER["num_codebooks"]))
    token_ids = [*codes[:-1, 0].tolist(), TALKER["stop_token_id"] if has_stopped else int(codes[-1, 0])]
    samples = np.repeat(codes[:-1].astype("<i2"), TALKER["samples_per_frame"] // TALKER["num_codebooks"])
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 2, TALKER["sample_rate"], 0, "NONE", ""))
        sound.writeframes(samples[:-_CUT_SAMPLES].tobytes())
    return {
        "token_ids": token_ids,
        "logprobs": values.logprobs(0, token_ids),
        "finish_reason": "stop" if has_stopped else "length",
        "codes": codes[:-1].tolist(),
        "wav": file.getvalue(),
    }
