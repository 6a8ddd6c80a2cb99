"""The requests and replies of vLLM's generate route, as stock vLLM and prime-rl's server spell them."""

import math
import re
from collections.abc import Sequence
from typing import Annotated, Any

import msgspec
import numpy as np
import pybase64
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

_FINISH_REASONS = {"stop": "stop", "length": "length", "repetition": "length", "abort": "abort"}
_PROMPT = b'"prompt_token_ids":['
_CUT = -1
"""Stands where the expected prefix was cut out of the prompt. No token has this id."""
_ROUTING = b'"routed_experts":'
_ROUTING_OPENS = re.compile(_ROUTING + rb'(?:\{"data":)?"')
_CUT_TEXT = "-"
"""Stands where the routing was cut out. No base64 has this character."""
_NPY_HEADER = re.compile(
    rb"\x93NUMPY\x01\x00..\{'descr': *'([<|][ui][1248])', *'fortran_order': *(True|False), *"
    rb"'shape': *\((\d+), *(\d+), *(\d+),? *\),? *\}\s*",
    re.DOTALL,
)
_ROW_DTYPES = ("uint8", "int8", "uint16", "int16", "uint32", "int32", "int64")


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


class _Logprob(Struct, gc=False):
    logprob: float
    token_id: int | None = None
    token: str | None = None


class _Logprobs(Struct):
    content: list[_Logprob] | None = None


class _RawRows(Struct):
    data: str
    shape: tuple[Int32, Int32, Int32]
    start: int | None = None
    dtype: str = "uint8"


class _Choice(Struct):
    token_ids: list[Int32] | None = None
    logprobs: _Logprobs | None = None
    finish_reason: str | None = None
    stop_reason: Int32 | str | None = None
    routed_experts: str | _RawRows | None = None
    sampling_mask: list[list[Int32]] | None = None
    weight_versions: list[WeightVersion] | None = None


class _PromptDetails(Struct):
    cached_tokens: Int32 | None = None


class _Usage(Struct):
    prompt_tokens_details: _PromptDetails | None = None


class _ErrorDetail(Struct):
    message: str = ""
    code: int | str | None = None


class _Failure(Struct):
    error: _ErrorDetail | str | None = None


class _Response(_Failure):
    choices: Annotated[list[_Choice], Meta(max_length=1)] = []
    prompt_token_ids: list[Annotated[int, Meta(ge=_CUT, lt=2**31)]] | None = None
    prompt_logprobs: list[dict[int, _Logprob] | None] | None = None
    mm_placeholders: dict[str, list[MediaRange]] | None = None
    mm_hashes: dict[str, list[str]] | None = None
    usage: _Usage | None = None
    speech: Raw = NO_SPEECH


_decode_response = msgspec.json.Decoder(_Response).decode


def read_refusal(status: int, body: bytes, *, in_stream: bool = False) -> Refusal:
    try:
        error = msgspec.json.decode(body, type=_Failure).error
    except (ValueError, RecursionError):
        error = None
    message = error.message if isinstance(error, _ErrorDetail) else error or body.decode(errors="replace")
    return Refusal(status, message, in_stream=in_stream)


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


def read_chunk(body: bytes, request: GenerateRequest) -> Chunk:
    """Most of a body is its routing and the expected start of its prompt. Both are cut out before it is parsed."""
    body, is_cut, routing = _cut(body, request.expected)
    try:
        response = _decode_response(body)
    except (ValueError, RecursionError) as error:
        raise EngineError(f"The engine's reply cannot be read: {str(error)[:300]}") from error
    if error_detail := response.error:
        code = error_detail.code if isinstance(error_detail, _ErrorDetail) else None
        raise read_refusal(code if isinstance(code, int) else 500, body, in_stream=True)
    choice = response.choices[0] if response.choices else _Choice()
    details = response.usage.prompt_tokens_details if response.usage else None
    return Chunk(
        prompt=_prompt(response, is_cut),
        token_ids=choice.token_ids or [],
        logprobs=_logprobs(choice),
        sampling_mask=choice.sampling_mask,
        rows=_rows(choice.routed_experts, routing, request.first_row or 0) if choice.routed_experts else None,
        weight_versions=choice.weight_versions,
        finish_reason=choice.finish_reason and _FINISH_REASONS.get(choice.finish_reason, choice.finish_reason),
        stop_reason=choice.stop_reason,
        num_cached=details.cached_tokens if details else None,
        prompt_logprobs=_prompt_logprobs(response),
        top_logprobs=_top_logprobs(body, request.num_top_logprobs)
        if request.num_top_logprobs and choice.token_ids
        else None,
        speech=response.speech,
    )


def _cut(body: bytes, expected: Buffer) -> tuple[bytes, bool, memoryview]:
    """What is left of the body, whether its prompt began with `expected`, and the routing's base64."""
    view, kept = memoryview(body), list[Buffer]()
    at = body.find(_PROMPT) + len(_PROMPT) if expected else 0
    if is_cut := at >= len(_PROMPT) and body.startswith(expected, at):
        kept += view[:at], b"%d," % _CUT
    at = at + len(expected) if is_cut else 0
    opening = _ROUTING_OPENS.match(body, max(body.find(_ROUTING, at), at))  # vLLM puts it after the prompt
    end = body.find(b'"', opening.end()) if opening else -1
    if opening is None or end < 0 or body.find(b"\\", opening.end(), end) >= 0:
        return b"".join((*kept, view[at:])) if kept else body, is_cut, view[:0]
    kept += view[at : opening.end()], _CUT_TEXT.encode(), view[end:]
    return b"".join(kept), is_cut, view[opening.end() : end]


def _prompt(response: _Response, is_cut: bool) -> EchoedPrompt | None:
    ids = response.prompt_token_ids
    if ids is None:
        return None
    is_cut = is_cut and ids[:1] == [_CUT]
    return EchoedPrompt(ids[is_cut:], is_cut, response.mm_placeholders or {}, response.mm_hashes)


def _logprobs(choice: _Choice) -> list[float]:
    ids, entries = choice.token_ids or [], (choice.logprobs and choice.logprobs.content) or []
    if len(entries) != len(ids):
        raise EngineError(f"The engine sent {len(entries)} logprobs for {len(ids)} tokens.")
    if entries and entries[0].token_id is None:  # some servers spell the id in the token's text
        is_same = ",".join([entry.token or "" for entry in entries]) + "," == "token_id:%d," * len(ids) % tuple(ids)
    else:
        is_same = [entry.token_id for entry in entries] == ids
    if not is_same:
        raise EngineError("The engine's logprobs are for other tokens than it sampled.")
    logprobs = [entry.logprob for entry in entries]
    if logprobs and min(logprobs) <= MISSING_LOGPROB:
        raise EngineError("The engine has no logprob for a sampled token (-9999.0).")
    return logprobs


def _top_logprobs(body: bytes, count: int) -> TopLogprobs:
    """A second pass, so that other turns never decode these. vLLM lists the sampled token too, wherever it ranks."""
    try:
        entries = msgspec.json.decode(body)["choices"][0]["logprobs"]["content"]
        best = [
            sorted(entry["top_logprobs"], key=lambda top: (-top["logprob"], top.get("rank") or 0))[:count]
            for entry in entries
        ]
        ids = [
            [top["token_id"] if "token_id" in top else top["token"].removeprefix("token_id:") for top in row]
            for row in best
        ]
        logprobs = [[top["logprob"] for top in row] for row in best]
        return TopLogprobs(np.array(ids, np.int32).reshape(len(entries), count), np.array(logprobs, np.float32))
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise EngineError(f"The engine did not send {count} top logprobs for each token.") from error


def _prompt_logprobs(response: _Response) -> list[float] | None:
    """NaN where the engine gave none."""
    entries, ids = response.prompt_logprobs, response.prompt_token_ids
    if entries is None or ids is None or len(entries) != len(ids):
        return None
    return [entry[id].logprob if entry and id in entry else math.nan for entry, id in zip(entries, ids, strict=True)]


def _rows(sent: str | _RawRows, cut: memoryview, first_row: int) -> RoutedExperts:
    text = sent if isinstance(sent, str) else sent.data
    try:
        data = pybase64.b64decode(cut if text == _CUT_TEXT else text, validate=True)
        if isinstance(sent, str):
            rows = _read_npy(data, first_row)
        else:
            start = first_row if sent.start is None else sent.start
            rows = RoutedExperts(data=data, shape=sent.shape, dtype=sent.dtype, start=start)
    except ValueError as error:
        raise EngineError(f"The engine's routed experts cannot be read: {str(error)[:300]}") from error
    if rows.dtype not in _ROW_DTYPES or len(rows.data) != rows.num_bytes:
        raise EngineError(f"The engine's routed experts are not {rows.shape} integers.")
    return rows


def _read_npy(data: bytes, start: int) -> RoutedExperts:
    """NumPy's own reader evaluates the header as Python, which would be a twentieth of a turn's time."""
    end = 10 + int.from_bytes(data[8:10], "little")
    if (header := _NPY_HEADER.fullmatch(data[:end])) is None:
        raise ValueError("bad .npy header")
    dtype, shape = np.dtype(header[1].decode()), (int(header[3]), int(header[4]), int(header[5]))
    rows: Any = memoryview(data)[end:]  # a view is written and encoded like bytes, and saves a copy
    if header[2] == b"True":
        rows = np.frombuffer(rows, dtype).reshape(shape, order="F").tobytes()
    return RoutedExperts(data=rows, shape=shape, dtype=dtype.name, start=start)
