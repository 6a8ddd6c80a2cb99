"""What the engine's errors mean for the caller and the operator."""

import re
from collections.abc import Sequence

from turnbridge.chat import Attachment
from turnbridge.engine.protocol import Refusal, WrongWeights
from turnbridge.errors import (
    BridgeError,
    ContextLengthExceeded,
    EngineError,
    EngineGlitch,
    InvalidMedia,
    InvalidRequest,
    UnsupportedContent,
)

PAUSED = (429, 503)
"""The engine is there but takes no work now."""
UNREACHABLE = (502, 504)
"""A router in front of it says that it is not there."""

_OVERLONG = re.compile(r"The decoder prompt \(length|maximum context length")
_UNSPEAKABLE = "The talker cannot speak"
_ITEM_LIMIT = re.compile(r"At most (\d+) (image|audio|video)")
_PROCESSOR = re.compile(r"Failed to apply \w+Processor")  # it goes on to list arguments such as add_special_tokens
_SAMPLING = re.compile(
    r"stop|logprobs|bad_words|logit_bias|token.ids|grammar|schema|structur|regex|choice|_token|repetiti|priority", re.I
)
_PAYLOAD = re.compile(
    r"\bb(['\"]).{64,}?(?:(?<!\\)\1|\Z)|[A-Za-z0-9+/=]{128,}|(?:\\x[0-9a-f]{2}\S{0,8}){4,}", re.DOTALL
)
_DECODER_FAILURES = {
    "audio": re.compile(r"Error opening <_io\.BytesIO|flac decoder|psf_fseek"),
    "video": re.compile("division by zero|video items, but instead found 0"),
}
"""vLLM answers 500 to audio that libsndfile cannot open or read, and in some models to a video of under 2 frames."""
NEEDS_NEWER = "turnbridge needs vLLM 0.30 or later."
_ADVICE = {
    401: "Set engine_api_key to the engine's key.",
    403: "Start vLLM with --enable-scale-out.",
    404: "It must serve /v1/models, /tokenize and /inference/v1/generate (--enable-scale-out).",
}


def without_media(text: str) -> str:
    """vLLM's messages can hold a media file, which belongs in no error and no log."""
    return _PAYLOAD.sub("...", text[:4096])


def _quote(error: Refusal) -> str:
    return without_media(error.message)[:400].strip() or "(no message)"


def explain(error: Exception) -> str:
    if isinstance(error, WrongWeights):
        return "The engine's weights changed or were lost while it sampled."
    if isinstance(error, Refusal):
        return f"The engine answered {error.status}: {_quote(error)} {_ADVICE.get(error.status, '')}".rstrip()
    return error.message if isinstance(error, BridgeError) else f"The engine cannot be reached: {error}"


def is_over_decode_limit(error: Refusal) -> bool:
    return "VLLM_MAX_MEDIA_REQUEST_DECODE_BYTES" in error.message


def may_want_data(error: Refusal) -> bool:
    """With its cache off, vLLM reports no miss: a part without data fails in the model's own processor, in any way."""
    is_explained = _OVERLONG.search(error.message) or error.message.startswith(_UNSPEAKABLE)
    return not error.in_stream and error.status in (400, 422, 500) and not is_explained


def caller_error(error: Refusal, new_media: Sequence[Attachment], adapter: str | None) -> BridgeError:
    """What to tell the caller of a refusal that waiting and retrying did not mend."""
    if error.status == 404 and adapter:
        return InvalidRequest(f"The engine has no adapter named {adapter!r}.", "adapter")
    if error.status in (400, 422):
        return _bad_request(error, new_media)
    if error.status == 500:
        suspects = [
            item for item in new_media if (sign := _DECODER_FAILURES.get(item.modality)) and sign.search(error.message)
        ]
        if suspects:
            return _bad_media(error, suspects)
    return (EngineGlitch if error.status >= 500 else EngineError)(explain(error))


def _bad_request(error: Refusal, new_media: Sequence[Attachment]) -> BridgeError:
    if error.message.startswith(_UNSPEAKABLE):
        return UnsupportedContent(_quote(error), "speech")
    if _OVERLONG.search(error.message):
        return ContextLengthExceeded(
            f"The prompt exceeds the model's maximum context length. {_quote(error)}", "messages"
        )
    if limit := _ITEM_LIMIT.search(error.message):
        origin = next((item.origin for item in reversed(new_media) if item.modality == limit[2]), "messages")
        return UnsupportedContent(f"The engine's --limit-mm-per-prompt allows {limit[1]} of {limit[2]}.", origin)
    if new_media and (_PROCESSOR.match(error.message) or not _SAMPLING.search(_quote(error))):
        return _bad_media(error, new_media)
    return InvalidRequest(f"The engine refused the request: {_quote(error)}", "sampling")


def _bad_media(error: Refusal, suspects: Sequence[Attachment]) -> InvalidMedia:
    named = [item for item in suspects if item.modality in error.message.lower()] or suspects
    hint = " A video needs at least two frames." if any(item.modality == "video" for item in named) else ""
    origin = named[0].origin if len(named) == 1 else "messages"
    return InvalidMedia(f"The engine could not use the media.{hint} It said: {_quote(error)}", origin)
