"""Reads the engine's answer to one call, as stock vLLM and prime-rl's server spell it.

A large answer stays in the kernel's buffers until the byte budget has room.
"""

import math
import re
from collections.abc import AsyncGenerator, AsyncIterator
from itertools import chain
from typing import Annotated, Any

import aiohttp
import msgspec
import numpy as np
import pybase64
from msgspec import Meta, Raw, Struct

from turnbridge.budget import FREE, Hold, Stage
from turnbridge.concurrency import Pacer, offload
from turnbridge.engine.protocol import (
    MISSING_LOGPROB,
    NO_SPEECH,
    Chunk,
    EchoedPrompt,
    EngineInfo,
    GenerateRequest,
    MediaRange,
    Refusal,
    Unreachable,
)
from turnbridge.errors import EngineError
from turnbridge.wire.arrays import Buffer
from turnbridge.wire.events import Received, read_events
from turnbridge.wire.sampling import Int32
from turnbridge.wire.tokens import RoutedExperts, TopLogprobs, WeightVersion

_ANSWER_COST = 2
"""An answer is in memory as its body, and as what that decodes to."""
_UNKNOWN_SIZE = 2**22
"""Stands for the size of an answer that a proxy has sent on without its length."""
_SLICE = 2**13
"""The most that is read of a stream at once: some 40 events of one token. aiohttp reads twice this ahead."""
_BACKLOG = 2**15
"""A stream is behind once it has read this many bytes of events, and has not yet come to the end of what was sent."""
_TOKEN_SIZE = 100
"""About the bytes of JSON for one sampled token."""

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


# From the socket


async def read_whole(response: aiohttp.ClientResponse, request: GenerateRequest, hold: Hold, pacer: Pacer) -> Chunk:
    size = response.content_length or _UNKNOWN_SIZE
    await hold.take(_ANSWER_COST * size, Stage.ENGINE_ANSWER)
    await pacer.wait()
    body = Received(size)
    while not response.content.at_eof():
        body.add((await response.content.readchunk())[0])
    return await offload(body.size // 4, read_chunk, body.take(), request)


async def read_streamed(
    response: aiohttp.ClientResponse, request: GenerateRequest, info: EngineInfo, hold: Hold, pacer: Pacer
) -> AsyncGenerator[Chunk]:
    """Two events can be large: the first has the prompt, and the last has the routing. Neither says its size.

    A stream that is behind waits for room too. Were thousands read side by side, each would hold all of its tokens
    until the end. So they are read a few at a time, the furthest first, and the rest stay with the engine.
    """
    row_size = math.prod(info.routing_shape or (0,)) * 4 // 3
    whole_size = (request.sampling.max_tokens or 0) * (_TOKEN_SIZE + row_size)
    expected_size, num_sampled, has_ended = len(request.expected) + 8 * len(request.token_ids), 0, False

    async def pieces() -> AsyncIterator[bytes]:
        line_size = backlog = 0
        while piece := await (response.content.read(_SLICE) if line_size <= FREE else response.content.readany()):
            was_small, end = line_size <= FREE, piece.rfind(b"\n")
            line_size = line_size + len(piece) if end < 0 else len(piece) - end - 1
            if was_small and line_size > FREE:
                await hold.take(_ANSWER_COST * max(expected_size, line_size), Stage.ENGINE_ANSWER)
            if was_small and (backlog - line_size > _SLICE or not num_sampled):  # as all are after a burst
                await pacer.wait()
            backlog = backlog + len(piece) if line_size else 0
            yield piece
            del piece
            if has_ended:
                continue  # its room is kept until the turn is stored
            if not line_size:  # the engine writes whole events, so it may have no more for a while
                hold.release()
            elif backlog - line_size > _BACKLOG and not hold.is_held:
                await hold.take(_ANSWER_COST * whole_size, Stage.STREAM_BACKLOG, num_sampled)

    async for _, data in read_events(pieces()):
        if len(data) < 16 and data.strip() == b"[DONE]":
            continue
        chunk = await offload(len(data) // 4, read_chunk, data, request)
        del data
        num_rows = len(chunk.token_ids) + (len(chunk.prompt.token_ids) if chunk.prompt else 0)
        expected_size = (0 if chunk.prompt else expected_size) + num_rows * row_size
        num_sampled += len(chunk.token_ids)
        has_ended |= chunk.finish_reason is not None
        yield chunk
    if not has_ended:
        raise Unreachable("the stream ended before the reply")


# From JSON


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


class _Ranked(_Logprob, gc=False):
    rank: int | None = None


class _TopEntry(Struct):
    top_logprobs: list[_Ranked]


class _TopEntries(Struct):
    content: list[_TopEntry]


class _TopChoice(Struct):
    logprobs: _TopEntries


class _TopResponse(Struct):
    choices: tuple[_TopChoice]


_decode_response = msgspec.json.Decoder(_Response).decode
_decode_top = msgspec.json.Decoder(_TopResponse).decode


def read_refusal(status: int, body: bytes, *, in_stream: bool = False) -> Refusal:
    try:
        error = msgspec.json.decode(body, type=_Failure).error
    except (ValueError, RecursionError):
        error = None
    message = error.message if isinstance(error, _ErrorDetail) else error or body.decode(errors="replace")
    return Refusal(status, message, in_stream=in_stream)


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
        rows = [entry.top_logprobs for entry in _decode_top(body).choices[0].logprobs.content]
        tops, sizes = list(chain.from_iterable(rows)), np.array(list(map(len, rows)))
        if sizes.min() < count:
            raise ValueError("too few")
        ids = [(top.token or "").removeprefix("token_id:") if top.token_id is None else top.token_id for top in tops]
        logprobs, ranks = np.array([top.logprob for top in tops]), np.array([top.rank or 0 for top in tops])
        order = np.lexsort((ranks, -logprobs, np.arange(len(rows)).repeat(sizes)))
        best = order[(sizes.cumsum() - sizes)[:, None] + np.arange(count)]
        return TopLogprobs(np.array(list(map(int, ids)), np.int32)[best], logprobs[best].astype(np.float32))
    except (ValueError, OverflowError) as error:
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
