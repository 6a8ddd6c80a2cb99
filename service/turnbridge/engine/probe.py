"""Finds out what an engine serves and which flags it runs with, by asking it.

Every prompt is a whole chat prompt from the model's template. Bare text would kill the talker of a vllm-omni engine.
"""

import re
from typing import Protocol, TypeVar

import msgspec
from msgspec import Struct, structs

from turnbridge.chat import Message, Modality, Setup
from turnbridge.engine.answers import read_chunk
from turnbridge.engine.errors import NEEDS_NEWER, PAUSED
from turnbridge.engine.protocol import (
    GENERATE,
    ONE_TOKEN,
    TALKER,
    UNNAMED,
    Chunk,
    EngineInfo,
    GenerateRequest,
    LacksPlugin,
    Refusal,
    Talker,
    write_request,
)
from turnbridge.engine.sockets import EngineHttp
from turnbridge.errors import EngineError
from turnbridge.render import Renderer
from turnbridge.wire.sampling import Sampling

T = TypeVar("T")

PROBE_HEADERS = {"X-Session-ID": "turnbridge-probe"}

_GREETING = Message("user", ("Hello.",))
# Many scripts, so that two vocabularies differ on it.
_TEXT = "Vocabulary: naïve façade, 中文分词, русский, العربية 🙂\n\tdef f(x): return x**20471  # zebra of the"
_RANK = re.compile(rb'^vllm:num_requests_running\{[^}]*\bengine="(\d+)"', re.MULTILINE)
_LATER_STAGE = re.compile(rb'^vllm:num_requests_running\{[^}]*\bstage="1"', re.MULTILINE)
_STOP_LIMIT = re.compile(r"Too many stop strings.*max number is (\d+)")
_MANY_STOPS = [f"<stop {number}>" for number in range(1025)]
_STARTED_AT = re.compile(rb"^process_start_time_seconds (\S+)", re.MULTILINE)


class Trial(Protocol):
    """Tries each modality on one engine. It needs a turn's checks, so it is in `turn/trial.py`."""

    @property
    def has_doubts(self) -> bool: ...

    async def media_off(self, http: EngineHttp, info: EngineInfo) -> dict[Modality, str]: ...


class _Model(Struct):
    id: str
    max_model_len: int | None = None
    parent: str | None = None


class _Models(Struct):
    data: list[_Model]


class _Tokenized(Struct):
    tokens: list[int]


class _Version(Struct):
    version: str


class _WeightInfo(Struct):
    weight_version: str


def _read(body: bytes, shape: type[T], path: str) -> T:
    try:
        return msgspec.json.decode(body, type=shape)
    except (ValueError, RecursionError) as error:
        raise EngineError(f"The engine's {path} cannot be read: {error}") from error


async def probe(http: EngineHttp, renderer: Renderer, num_ranks: int | None, trial: Trial) -> tuple[EngineInfo, str]:
    """With its weight version."""
    models = _read(await http.fetch("/v1/models"), _Models, "/v1/models").data
    model = next((model for model in models if model.parent is None), None)
    if model is None or not model.max_model_len:
        raise EngineError("The engine's /v1/models lists no model with a max_model_len.")
    await _check_vocabulary(http, renderer, model.id)
    metrics, talker = await _read_metrics(http), await _find_talker(http)
    if talker is None and _LATER_STAGE.search(metrics):  # it gets no prompt, since some would end its talker's process
        raise LacksPlugin("The engine is vllm-omni without the speech plug-in. Start it as turnbridge-speech.")
    # A model can be sure of its own first token, such as <think>, which would make even a raw logprob 0.
    unlikely = structs.replace(ONE_TOKEN, allowed_token_ids=renderer.encode("zebra")[-1:])
    try:
        chunk = await one_token(http, renderer, model.id, unlikely)
    except (Refusal, EngineError):
        await _raise_if_too_old(http)
        raise
    if chunk.prompt is None:
        await _raise_if_too_old(http)
    if not chunk.logprobs:
        raise EngineError("The engine sent no token when asked for one.")
    ranks, started_at = {int(rank) for rank in _RANK.findall(metrics)}, _STARTED_AT.search(metrics)
    info = EngineInfo(
        model=model.id,
        context_length=model.max_model_len,
        # With one candidate left, its logprob is 0 only if it is taken after truncation.
        logprobs_mode="processed_logprobs" if abs(chunk.logprobs[0]) < 1e-6 else "raw_logprobs",
        has_routing=chunk.rows is not None,
        has_sampling_mask=chunk.sampling_mask is not None,
        # Ranks are pinned only where one server has them all, which is when they count from 0.
        num_ranks=num_ranks or (len(ranks) if ranks == set(range(len(ranks) or 1)) else 1),
        max_stop_strings=await _find_stop_limit(http, renderer, model.id),
        routing_shape=chunk.rows.shape[1:] if chunk.rows else None,
        started_at=started_at[1].decode(errors="replace") if started_at else None,
        has_many_frontends=bool(ranks) and not started_at,  # their shared metrics describe no one process
        talker=talker,
    )
    if renderer.modalities:
        info = structs.replace(info, media_off=await trial.media_off(http, info))
        chunk = await one_token(http, renderer, model.id)  # the weights may have changed during the trial
    return info, version_of(chunk)


def version_of(chunk: Chunk) -> str:
    return chunk.weight_versions[-1].version if chunk.weight_versions else UNNAMED


async def read_version(http: EngineHttp) -> str:
    """Raises `Refusal` on an engine without the weight routes."""
    return _read(await http.fetch("/weight_info"), _WeightInfo, "/weight_info").weight_version


async def one_token(http: EngineHttp, renderer: Renderer, model: str, sampling: Sampling = ONE_TOKEN) -> Chunk:
    prompt = renderer.render(Setup(), [_GREETING], None, max_tokens=2**31)
    request = GenerateRequest(token_ids=prompt.token_ids, sampling=sampling)
    chunk = read_chunk(await http.fetch(GENERATE, write_request(request, {}, {"model": model}), PROBE_HEADERS), request)
    if chunk.finish_reason == "abort":
        raise Refusal(503, "the request was aborted")
    return chunk


async def _raise_if_too_old(http: EngineHttp) -> None:
    """Asked only to explain a failure, since a patched or self-built vLLM can work whatever its number says."""
    try:
        version = _read(await http.fetch("/version"), _Version, "/version").version
    except (Refusal, EngineError):
        return
    if (minor := re.match(r"0\.(\d+)\.\d", version)) and int(minor[1]) < 30:
        raise EngineError(
            f"The engine is vLLM {version}, whose token route does not return the prompt that it ran. {NEEDS_NEWER}"
        )


async def _find_stop_limit(http: EngineHttp, renderer: Renderer, model: str) -> int | None:
    """vLLM names its limit when it refuses a request with too many."""
    try:
        await one_token(http, renderer, model, structs.replace(ONE_TOKEN, stop=_MANY_STOPS))
    except Refusal as refusal:
        if refusal.status in PAUSED:
            raise
        return int(found[1]) if (found := _STOP_LIMIT.search(refusal.message)) else None
    return None


async def _check_vocabulary(http: EngineHttp, renderer: Renderer, model: str) -> None:
    control = renderer.decode(renderer.stop_token_ids) + "".join(renderer.banned_words)
    text = _TEXT if renderer.is_tekken else _TEXT + control  # Mistral's own tokenizer reads those as plain text
    body = msgspec.json.encode({"model": model, "prompt": text, "add_special_tokens": False})
    if _read(await http.fetch("/tokenize", body), _Tokenized, "/tokenize").tokens != renderer.encode(text):
        raise EngineError(f"The engine serves {model}, whose vocabulary is not this model's.")


async def _find_talker(http: EngineHttp) -> Talker | None:
    try:
        return _read(await http.fetch(TALKER), Talker, TALKER)
    except Refusal as refusal:
        if refusal.status >= 500:
            raise
        return None


async def _read_metrics(http: EngineHttp) -> bytes:
    try:
        return await http.fetch("/metrics")
    except Refusal:
        return b""
