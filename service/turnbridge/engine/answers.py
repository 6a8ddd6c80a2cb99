"""Reads the engine's answer to one call. A large answer stays in the kernel's buffers until the budget has room."""

import math
from collections.abc import AsyncGenerator, AsyncIterator

import aiohttp

from turnbridge.budget import FREE, Hold, Stage
from turnbridge.concurrency import Pacer, offload
from turnbridge.engine.protocol import Chunk, EngineInfo, GenerateRequest, Unreachable, read_chunk
from turnbridge.wire.events import Received, read_events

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
            if was_small and (backlog > _SLICE or not num_sampled):  # after a burst, all streams are behind or just beginning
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
