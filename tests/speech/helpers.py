import base64
import io
import wave

import numpy as np
import pytest

ON_REAL_ENGINE = [pytest.mark.extra, pytest.mark.engine, pytest.mark.xdist_group("speech_engine")]


def frames(count):
    """The talker's sampling for exactly this many frames."""
    return {"min_tokens": count + 1, "max_tokens": count + 1}


def samples_of(wav):
    """`wav` is the file or its base64."""
    with wave.open(io.BytesIO(base64.b64decode(wav) if isinstance(wav, str) else wav)) as file:
        assert (file.getnchannels(), file.getsampwidth(), file.getframerate()) == (1, 2, 24_000)
        return np.frombuffer(file.readframes(file.getnframes()), "<i2")


def assert_same_speech(speech, made):
    """`speech` is the client's, and `made` the fake engine's."""
    assert (speech.wav, speech.finish_reason) == (made["wav"], made["finish_reason"])
    for name in ("token_ids", "logprobs", "codes"):
        assert getattr(speech, name).tolist() == made[name]
