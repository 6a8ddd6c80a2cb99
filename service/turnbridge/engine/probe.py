"""Find out what an engine serves and which flags it runs with, by asking it."""

import re
from typing import TypeVar

import msgspec
from msgspec import Struct

from turnbridge.engine.http import GENERATE, EngineHttp
from turnbridge.engine.wire import Refusal, read_chunk, request_body
from turnbridge.errors import EngineError
from turnbridge.render import Renderer
from turnbridge.rollout.exchange import Chunk, EngineFacts, Query

T = TypeVar("T")

# Many scripts, so that two vocabularies differ on it, and no sense, so that no model is sure of the next token.
_TEXT = "Vocabulary: naïve façade, 中文分词, русский, العربية 🙂\n\tdef f(x): return x**20471  # zebra of the"
_RANK = re.compile(rb'^vllm:num_requests_running\{[^}]*\bengine="(\d+)"', re.MULTILINE)


class _Model(Struct):
    id: str
    max_model_len: int | None = None
    parent: str | None = None


class _Models(Struct):
    data: list[_Model]


class _Tokenized(Struct):
    tokens: list[int]


def _read(body: bytes, shape: type[T], path: str) -> T:
    try:
        return msgspec.json.decode(body, type=shape)
    except (ValueError, RecursionError) as error:
        raise EngineError(f"The engine's {path} cannot be read: {error}") from error


async def probe(http: EngineHttp, renderer: Renderer, num_ranks: int | None) -> EngineFacts:
    models = _read(await http.fetch("/v1/models"), _Models, "/v1/models").data
    model = next((model for model in models if model.parent is None), None)
    if model is None or not model.max_model_len:
        raise EngineError("The engine's /v1/models lists no model with a max_model_len.")
    await _check_vocabulary(http, renderer, model.id)
    chunk = await one_token(http, renderer, model.id)
    if chunk.finish_reason == "abort":
        raise Refusal(503, "the request was aborted")
    if not chunk.logprobs:
        raise EngineError("The engine sent no token when asked for one.")
    return EngineFacts(
        model=model.id,
        context_length=model.max_model_len,
        # With one candidate left, its logprob is 0 only if it is taken after truncation.
        logprobs_mode="processed_logprobs" if abs(chunk.logprobs[0]) < 1e-6 else "raw_logprobs",
        has_routing=chunk.rows is not None,
        has_sampling_mask=chunk.sampling_mask is not None,
        num_ranks=num_ranks or await _count_ranks(http),
    )


async def one_token(http: EngineHttp, renderer: Renderer, model: str) -> Chunk:
    params = {"max_tokens": 1, "top_k": 1, "temperature": 1.0, "logprobs": 0}
    query = Query(b"", renderer.encode(_TEXT[-32:]), b"", (), (), params)
    return read_chunk(await http.fetch(GENERATE, request_body(query, [], {"model": model})), b"")


async def _check_vocabulary(http: EngineHttp, renderer: Renderer, model: str) -> None:
    text = _TEXT + renderer.decode(renderer.stop_token_ids) + "".join(renderer.banned_words)
    body = msgspec.json.encode({"model": model, "prompt": text, "add_special_tokens": False})
    if _read(await http.fetch("/tokenize", body), _Tokenized, "/tokenize").tokens != renderer.encode(text):
        raise EngineError(f"The engine serves {model}, whose vocabulary is not this model's.")


async def _count_ranks(http: EngineHttp) -> int:
    """Ranks are pinned only where one server has them all, which is when they count from 0."""
    try:
        ranks = {int(rank) for rank in _RANK.findall(await http.fetch("/metrics"))}
    except Refusal:
        return 1
    return len(ranks) if ranks == set(range(len(ranks) or 1)) else 1
