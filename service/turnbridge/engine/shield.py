"""Keeps vLLM from rewriting the text of a prompt that has media. `render/rewrites.py` says when it would.

It takes two calls, which is rare. The first has the endangered tokens masked, and only tells how each item expands. The
second sends the true, expanded prompt with `features`, and vLLM runs that as it is.
"""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing

from msgspec import structs

from turnbridge.engine.protocol import Chunk, EchoedPrompt, GenerateRequest, MediaMiss, MediaRange
from turnbridge.errors import EngineError
from turnbridge.media import MediaFile
from turnbridge.render.rewrites import Rewrites
from turnbridge.rollout.tree import unpack_json_run

Call = Callable[[GenerateRequest, list[MediaFile]], AsyncGenerator[Chunk]]


def without_overlaps(spans: list[MediaRange]) -> list[MediaRange]:
    """Where the padding of two images has merged into one token, vLLM puts it in both ranges. It goes to the first."""
    trimmed = spans[:1]
    for span in spans[1:]:
        if span.offset == trimmed[-1].offset + trimmed[-1].length - 1:
            is_embed = span.is_embed[1:] if isinstance(span.is_embed, list) else span.is_embed
            span = MediaRange(span.offset + 1, span.length - 1, is_embed)
        trimmed.append(span)
    return trimmed


async def expanded(
    request: GenerateRequest, rewrites: Rewrites, files: list[MediaFile], call: Call
) -> GenerateRequest | Chunk:
    """The request for the second call, or the first call's chunk if that was aborted."""
    ids = unpack_json_run(request.history) + request.token_ids
    # What follows the last placeholder needs no expanding, but for one token that may merge with its padding.
    cut = max(at for at, id in enumerate(ids) if id in request.placeholder_ids) + 2
    masked, filler = rewrites.masked(ids[:cut])
    first = request.preparation(masked, len(request.media))
    chunks = await _all_of(call(first, files))
    if files and chunks[-1].finish_reason != "abort":
        try:  # by name alone, since `features` is not safe with an engine that has not kept the files
            chunks = await _all_of(call(first, []))
        except MediaMiss as miss:
            raise EngineError(
                "The engine would rewrite this branch's text. To prevent that, its media cache must hold all of the "
                "branch's media: raise vLLM's --mm-processor-cache-gb."
            ) from miss
    if chunks[-1].finish_reason == "abort":
        return Chunk(None, [], [], None, None, None, "abort", None, None, None)
    echo = chunks[0].prompt
    if echo is None or not echo.hashes:
        raise EngineError("The engine would rewrite this branch's text, and is too old for `features` to prevent it.")
    ranges = {modality: without_overlaps(spans) for modality, spans in echo.ranges.items()}
    hidden = [id for id, shown in zip(ids, masked, strict=False) if shown == filler]
    return structs.replace(
        request,
        history=b"",
        token_ids=_unmasked(echo, filler, hidden) + ids[cut:],
        media=(),
        features={"mm_hashes": echo.hashes, "mm_placeholders": ranges},
    )


async def _all_of(stream: AsyncGenerator[Chunk]) -> list[Chunk]:
    async with aclosing(stream):
        return [chunk async for chunk in stream]


def _unmasked(echo: EchoedPrompt, filler: int, hidden: list[int]) -> list[int]:
    """Outside the media ranges, each filler stands for the next of `hidden`."""
    ids, spans = list(echo.token_ids), [span for spans in echo.ranges.values() for span in spans]
    inside = {at for span in spans for at in range(span.offset, span.offset + span.length)}
    places = [at for at, id in enumerate(ids) if id == filler and at not in inside]
    if len(places) != len(hidden):
        raise EngineError("The engine changed a prompt's text while it expanded its media.")
    for at, id in zip(places, hidden, strict=True):
        ids[at] = id
    return ids
