"""Media ranges where vLLM rewrites a prompt. `render/rewrites.py` says when it does."""

from turnbridge.engine.protocol import MediaRange


def without_overlaps(spans: list[MediaRange]) -> list[MediaRange]:
    """Where the padding of two images has merged into one token, vLLM puts it in both ranges. It goes to the first."""
    trimmed = spans[:1]
    for span in spans[1:]:
        if span.offset == trimmed[-1].offset + trimmed[-1].length - 1:
            is_embed = span.is_embed[1:] if isinstance(span.is_embed, list) else span.is_embed
            span = MediaRange(span.offset + 1, span.length - 1, is_embed)
        trimmed.append(span)
    return trimmed
