"""Reads the engine's answer to one call. A large answer stays in the kernel's buffers until the budget has room."""

import math
from collections.abc import AsyncGenerator, AsyncIterator

import aiohttp

from turnbridge.budget import FREE, Hold, Stage
from turnbridge.concurrency import HEAVY, Pacer, offload
from turnbridge.engine.protocol import Chunk, EngineInfo, GenerateRequest, Unreachable, read_chunk
from turnbridge.wire.events import Received, read_events

_ANSWER_COST = 2
"""An answer is in memory as its body, and as what that decodes to."""
_UNKNOWN_SIZE = 2**22
"""Stands for the size of an answer that a proxy has sent on without its length."""
_SLICE = 2**15
"""The most that is read of a stream at once: some 150 events of one token, which take a few milliseconds."""
_LARGE_EVENT = 2**12


async def read_whole(response: aiohttp.ClientResponse, request: GenerateRequest, hold: Hold, pacer: Pacer) -> Chunk:
    size = response.content_length or _UNKNOWN_SIZE
    await hold.take(_ANSWER_COST * size, Stage.ENGINE_ANSWER)
    await pacer.wait()
    body = Received(size)
    response.content.set_read_chunk_size(HEAVY)  # it has room now, so the socket need not be paused after each read
    while not response.content.at_eof():
        body.add((await response.content.readchunk())[0])
    return await offload(body.size // 4, read_chunk, body.take(), request)


async def read_streamed(
    response: aiohttp.ClientResponse, request: GenerateRequest, info: EngineInfo, hold: Hold, pacer: Pacer
) -> AsyncGenerator[Chunk]:
    """Two events can be large: the first has the prompt, and the last has the routing. Neither says its size."""
    row_size = math.prod(info.routing_shape or (0,))
    expected_size, has_ended = len(request.expected) + 8 * len(request.token_ids), False

    async def pieces() -> AsyncIterator[bytes]:
        line_size = 0
        while piece := await response.content.read(_SLICE if line_size <= FREE else HEAVY):
            was_small, end = line_size <= FREE, piece.rfind(b"\n")
            line_size = line_size + len(piece) if end < 0 else len(piece) - end - 1
            if was_small and line_size > FREE:
                await hold.take(_ANSWER_COST * max(expected_size, line_size), Stage.ENGINE_ANSWER)
            if was_small and len(piece) > _LARGE_EVENT:  # the stream is behind, as all are after a burst
                await pacer.wait()
            yield piece

    async for _, data in read_events(pieces()):
        if len(data) > _LARGE_EVENT:
            chunk = await offload(len(data) // 4, read_chunk, data, request)
        elif data.strip() == b"[DONE]":
            continue
        else:
            chunk = read_chunk(data, request)
        is_large = len(data) > FREE
        del data
        num_rows = len(chunk.token_ids) + (len(chunk.prompt.token_ids) if chunk.prompt else 0)
        expected_size = (0 if chunk.prompt else expected_size) + num_rows * row_size * 4 // 3
        has_ended |= chunk.finish_reason is not None
        yield chunk
        if is_large and not has_ended:
            hold.release()
    if not has_ended:
        raise Unreachable("the stream ended before the reply")
