"""What is asked of vLLM's generate route, how a request is spelled, and what can come of it."""

from collections.abc import Sequence
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Raw, Struct

from turnbridge.chat import Attachment, Modality
from turnbridge.errors import EngineError
from turnbridge.render.rewrites import Rewrites
from turnbridge.rollout.records import PlacedMedia
from turnbridge.wire.arrays import Buffer
from turnbridge.wire.sampling import Int32, Positive, Sampling
from turnbridge.wire.speech import SpeechOptions
from turnbridge.wire.tokens import LogprobsMode, RoutedExperts, TopLogprobs, WeightVersion

GENERATE = "/inference/v1/generate"
TALKER = "/inference/v1/talker"
"""Only the speech plug-in serves this."""
NO_SPEECH = Raw()
NO_SEED = -1
UNNAMED = "default"
"""The weight version of an engine that has just started."""
LEAST_TEMPERATURE = 0.01
"""vLLM silently raises any temperature between 0 and this."""
ONE_TOKEN = Sampling(max_tokens=1, temperature=1.0, top_k=1)
"""For a request whose token is thrown away. An engine that returns sampling masks refuses one without `top_k`."""

_MUST_AGREE = (
    "model",
    "context_length",
    "logprobs_mode",
    "routing_shape",
    "has_sampling_mask",
    "talker",
    "modalities_off",
)
MISSING_LOGPROB = -9999.0
MAX_LOGPROB = 1e-3
"""Rounding can take a logprob this far above 0."""


class Talker(Struct, frozen=True):
    """The part of an engine that speaks replies."""

    voices: Annotated[tuple[str, ...], Meta(min_length=1)]
    """The first is the default."""
    max_tokens: Positive
    """For a request that gives none."""
    stop_token_id: Int32
    num_codebooks: Positive
    codebook_size: Positive
    sample_rate: Positive
    samples_per_frame: Positive


class EngineInfo(Struct, frozen=True):
    """What a running engine was found to do."""

    model: str
    context_length: int
    logprobs_mode: LogprobsMode
    has_routing: bool
    has_sampling_mask: bool
    num_ranks: int
    max_stop_strings: int | None
    routing_shape: tuple[int, ...] | None = None
    started_at: str | None = None
    """When its process started. A server with several API processes does not say."""
    has_many_frontends: bool = False
    talker: Talker | None = None
    media_off: dict[Modality, str] = {}
    """The modalities that failed their trial, each with the cause."""

    @property
    def modalities_off(self) -> list[Modality]:
        return sorted(self.media_off)

    def why_off(self, modality: Modality) -> str:
        return f"{modality.title()} input is turned off, because its trial failed. {self.media_off[modality]}"

    def differences(self, other: "EngineInfo") -> list[str]:
        """Why a rollout could not move from one to the other."""
        return [
            f"{name} is {getattr(self, name)!r}, not {getattr(other, name)!r}"
            for name in _MUST_AGREE
            if getattr(self, name) != getattr(other, name)
        ]


class GenerateRequest(Struct, frozen=True, kw_only=True):
    """The prompt is `history`, a run of ids in JSON such as `1,2,3,`, and then `token_ids`."""

    history: Buffer = b""
    token_ids: list[int]
    expected: Buffer = b""
    """The run that the expanded prompt should start with."""
    media: Sequence[PlacedMedia | Attachment] = ()
    placeholder_ids: frozenset[int] = frozenset()
    """Each item of `media` has one of these ids in the prompt."""
    rewrites: Rewrites | None = None
    features: dict[str, Any] | None = None
    """In place of `media`, for a prompt that is expanded already. See `shield.py`."""
    sampling: Sampling
    first_row: int | None = None
    """The first position whose routing is wanted."""
    num_top_logprobs: int = 0
    with_prompt_logprobs: bool = False
    stream_interval: int | None = None
    speech: SpeechOptions | None = None

    def preparation(self, token_ids: list[int], num_media: int) -> "GenerateRequest":
        """A request that only has the engine process the start of this prompt, which holds this many items.

        An engine that returns routing always sends some. It is spared the rows before the last stored item.
        """
        media = self.media[:num_media]
        stored = max((item.offset for item in media if isinstance(item, PlacedMedia)), default=0)
        return GenerateRequest(
            token_ids=token_ids,
            media=media,
            placeholder_ids=self.placeholder_ids,
            rewrites=self.rewrites,
            sampling=ONE_TOKEN,
            first_row=None if self.first_row is None else stored,
        )


class MediaRange(Struct, frozen=True, gc=False):
    offset: int
    length: int
    is_embed: list[bool] | bool | None = False
    """None means all positions. False stands for an engine that does not say."""


class EchoedPrompt(Struct, frozen=True):
    """The expanded prompt as the engine reports it."""

    token_ids: list[int]
    after_expected: bool
    """True when the prompt began with the request's `expected` bytes, which `token_ids` then leaves out."""
    ranges: dict[str, list[MediaRange]]
    hashes: dict[str, list[str]] | None = None
    """The engine's own names for the items."""


class Chunk(Struct, frozen=True):
    """A piece of a streamed reply, or all of a whole one."""

    prompt: EchoedPrompt | None
    token_ids: list[int]
    logprobs: list[float]
    sampling_mask: list[list[int]] | None
    rows: RoutedExperts | None
    weight_versions: list[WeightVersion] | None
    """Counted from this call's first sampled token."""
    finish_reason: str | None
    """`stop`, `length` or `abort`. Any other is a failure."""
    stop_reason: int | str | None
    num_cached: int | None
    prompt_logprobs: list[float] | None
    top_logprobs: TopLogprobs | None = None
    speech: Raw = NO_SPEECH
    """As JSON, which `speech/reply.py` reads. It comes with the finish reason."""


class LacksPlugin(EngineError):
    """A vllm-omni without the speech plug-in. Its token route answers with code2wav's output, and not the thinker's."""


class EngineFailure(Exception):
    """A call failed. `retries.py` decides whether to make it again, and what to tell the caller."""


class Unreachable(EngineFailure):
    """The connection failed or broke."""


class Refusal(EngineFailure):
    """The engine answered with an error. Inside a stream, tokens may have come before it."""

    def __init__(self, status: int, message: str, *, in_stream: bool = False) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.in_stream = in_stream


class MediaMiss(EngineFailure):
    """The engine may lack a file that it was sent only the hash of."""


class TooMuchMedia(EngineFailure):
    """The engine would not decode this many files in one request."""

    def __init__(self, num_files: int) -> None:
        self.num_files = num_files


class WrongWeights(EngineFailure):
    """The call's tokens may come from other weights than their version would name."""


def write_request(request: GenerateRequest, urls: dict[str, bytes], fields: dict[str, Any], suffix: str = "") -> bytes:
    """Joined from ready bytes, so that the history and the media are copied once and never encoded.

    A file that has no data URL in `urls` is sent as its name alone, which is its hash and `suffix`. `fields` are
    further top-level fields.
    """
    sampling = request.sampling
    params = msgspec.to_builtins(sampling) | {"logprobs": request.num_top_logprobs}
    params |= {"skip_special_tokens": False} if sampling.stops else {"detokenize": False}
    if request.first_row is not None:
        params["routed_experts_prompt_start"] = request.first_row
    if request.stream_interval:
        params["stream_interval"] = request.stream_interval
    if request.with_prompt_logprobs:
        params["prompt_logprobs"] = 0
    if sampling.structured_outputs:  # or an engine with --reasoning-parser applies no grammar until reasoning has ended
        fields = fields | {"reasoning_ended": True}
    if speech := request.speech:
        fields = fields | {"speech": {"voice": speech.voice, "sampling_params": speech.sampling}}
    if request.features:
        fields = fields | {"features": request.features}
    parts: list[bytes] = []
    for item in request.media:
        # vLLM has one cache for all modalities, and an MP4 can be both a video and audio.
        name = item.hash + suffix + ("" if item.modality == "image" else item.modality)
        head = b'{"type":"%s_url","uuid":"%s"' % (item.modality.encode(), name.encode())
        parts += (b",", head, b',"url":"', urls[item.hash], b'"}') if item.hash in urls else (b",", head, b"}")
    media = (b',"content_parts":[', *parts[1:], b"]") if parts else ()
    ids = msgspec.json.encode(request.token_ids)[1:]
    rest = msgspec.json.encode(fields | {"sampling_params": params, "return_token_ids": True})[1:]
    history = request.history if request.token_ids else request.history[:-1]
    if request.rewrites and request.rewrites.spellings and request.media:
        history, ids = request.rewrites.spelled(bytes(history)), request.rewrites.spelled(ids)
    return b"".join((b'{"token_ids":[', history, ids, *media, b",", rest))
