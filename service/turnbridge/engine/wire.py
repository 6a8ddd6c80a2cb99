"""The generate route's JSON, as stock vLLM and prime-rl's server write it."""

import io
import math
import re
from typing import Annotated, Any

import msgspec
import numpy as np
import pybase64
from msgspec import Meta, Struct

from turnbridge.errors import EngineError
from turnbridge.rollout.exchange import Chunk, Echo, Query, Range, Rows
from turnbridge.wire.sampling import Int32
from turnbridge.wire.tokens import WeightVersion

_PROMPT = b'"prompt_token_ids":['
_CUT = -1
"""Stands where the expected prefix was cut out of the prompt. No token has this id."""
_ROUTING = b'"routed_experts":'
_ROUTING_OPENS = re.compile(_ROUTING + rb'(?:\{"data":)?"')
_CUT_TEXT = "-"
"""Stands where the routing was cut out. No base64 has this character."""
_ROW_DTYPES = ("uint8", "int8", "uint16", "int16", "uint32", "int32", "int64")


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
    mm_placeholders: dict[str, list[Range]] | None = None
    usage: _Usage | None = None


_decode_response = msgspec.json.Decoder(_Response).decode


class Refusal(Exception):
    """The engine answered with an error, as a status or inside a stream."""

    is_status = True
    """False inside a 200, where tokens may have come before it."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.message = message


def refusal(status: int, body: bytes) -> Refusal:
    try:
        error = msgspec.json.decode(body, type=_Failure).error
    except (ValueError, RecursionError):
        error = None
    return Refusal(status, error.message if isinstance(error, _ErrorDetail) else error or body.decode(errors="replace"))


def _inside_reply(error: Refusal) -> Refusal:
    error.is_status = False
    return error


def content_part(modality: str, media_hash: str, url: bytes | None) -> bytes:
    head = b'{"type":"%s_url","uuid":"%s"' % (modality.encode(), media_hash.encode())
    return b"".join((head, b',"url":"', url, b'"}')) if url else head + b"}"


def request_body(query: Query, parts: list[bytes], fields: dict[str, Any]) -> bytes:
    """Joined from ready bytes, so that the history and the media are copied once and never encoded."""
    rest = msgspec.json.encode(fields | {"sampling_params": query.params, "return_token_ids": True})
    ids = msgspec.json.encode(query.token_ids)[1:]
    history = query.history if query.token_ids else query.history[:-1]
    listed = [piece for part in parts for piece in (b",", part)][1:]
    media = (b',"content_parts":[', *listed, b"]") if parts else ()
    return b"".join((b'{"token_ids":[', history, ids, *media, b",", rest[1:]))


def read_chunk(body: bytes, expected: bytes | memoryview) -> Chunk:
    """Most of a body is its routing and the `expected` start of its prompt. Both are cut out, and never parsed."""
    body, routing = _cut_routing(body)
    at = body.find(_PROMPT) + len(_PROMPT) if expected else 0
    is_cut = at >= len(_PROMPT) and body.startswith(expected, at)
    if is_cut:
        body = b"%s%d,%s" % (body[:at], _CUT, body[at + len(expected) :])
    try:
        response = _decode_response(body)
    except (ValueError, RecursionError) as error:
        raise EngineError(f"The engine's reply cannot be read: {str(error)[:300]}") from error
    if error_detail := response.error:
        code = error_detail.code if isinstance(error_detail, _ErrorDetail) else None
        raise _inside_reply(refusal(code if isinstance(code, int) else 500, body))
    choice = response.choices[0] if response.choices else _Choice()
    details = response.usage.prompt_tokens_details if response.usage else None
    return Chunk(
        echo=_echo(response, is_cut),
        token_ids=choice.token_ids or [],
        logprobs=_logprobs(choice),
        sampling_mask=choice.sampling_mask,
        rows=_rows(choice.routed_experts, routing) if choice.routed_experts else None,
        weight_versions=choice.weight_versions,
        finish_reason=choice.finish_reason,
        stop_reason=choice.stop_reason,
        num_cached=details.cached_tokens if details else None,
    )


def _cut_routing(body: bytes) -> tuple[bytes, memoryview]:
    view, opening = memoryview(body), _ROUTING_OPENS.match(body, max(body.find(_ROUTING), 0))
    end = body.find(b'"', opening.end()) if opening else -1
    if opening is None or end < 0 or body.find(b"\\", opening.end(), end) >= 0:
        return body, view[:0]
    return b"".join((view[: opening.end()], _CUT_TEXT.encode(), view[end:])), view[opening.end() : end]


def _echo(response: _Response, is_cut: bool) -> Echo | None:
    ids = response.prompt_token_ids
    if ids is None:
        return None
    is_cut = is_cut and ids[:1] == [_CUT]
    return Echo(ids[is_cut:], is_cut, response.mm_placeholders or {})


def _logprobs(choice: _Choice) -> list[float]:
    ids, entries = choice.token_ids or [], (choice.logprobs and choice.logprobs.content) or []
    if len(entries) != len(ids):
        raise EngineError(f"The engine sent {len(entries)} logprobs for {len(ids)} tokens.")
    if [entry.token_id for entry in entries] != ids and [entry.token for entry in entries] != [
        f"token_id:{token_id}" for token_id in ids
    ]:
        raise EngineError("The engine's logprobs are for other tokens than it sampled.")
    return [entry.logprob for entry in entries]


def _rows(sent: str | _RawRows, cut: memoryview) -> Rows:
    text = sent if isinstance(sent, str) else sent.data
    try:
        data = pybase64.b64decode(cut if text == _CUT_TEXT else text, validate=True)
        rows = _read_npy(data) if isinstance(sent, str) else Rows(data, sent.shape, sent.dtype, sent.start)
    except ValueError as error:
        raise EngineError(f"The engine's routed experts cannot be read: {str(error)[:300]}") from error
    if rows.dtype not in _ROW_DTYPES or len(rows.data) != math.prod(rows.shape) * np.dtype(rows.dtype).itemsize:
        raise EngineError(f"The engine's routed experts are not {rows.shape} integers.")
    return rows


def _read_npy(data: bytes) -> Rows:
    file = io.BytesIO(data)
    np.lib.format.read_magic(file)
    try:
        (num_rows, num_layers, top_k), is_fortran, dtype = np.lib.format.read_array_header_1_0(file)
    except Exception as error:  # NumPy evaluates the header as Python, which fails in many ways
        raise ValueError("bad .npy header") from error
    if not dtype.isnative or min(num_rows, num_layers, top_k) < 0:
        raise ValueError("bad .npy header")
    shape, rows = (num_rows, num_layers, top_k), memoryview(data)[file.tell() :]
    return Rows(
        np.frombuffer(rows, dtype).reshape(shape, order="F").tobytes() if is_fortran else rows, shape, dtype.name
    )
