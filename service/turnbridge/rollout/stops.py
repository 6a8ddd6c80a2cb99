"""Stop strings across the join of a resumed reply, where vLLM cannot see them."""

from collections.abc import Callable, Sequence

Decode = Callable[[list[int]], str]


def _ending(token_ids: list[int], stops: Sequence[str], decode: Decode) -> tuple[str, str]:
    """Enough of the text's end to hold any stop string: before the last token, and with it."""
    recent = token_ids[-max(len(stop.encode()) for stop in stops) - 4 :]
    return decode(recent[:-1]), decode(recent)


def may_straddle(token_ids: list[int], stops: Sequence[str], decode: Decode) -> bool:
    """Whether the text ends in the start of a stop string, or in part of a character."""
    if not (token_ids and stops):
        return False
    _, text = _ending(token_ids, stops, decode)
    return text.endswith(("\ufffd", *(stop[:length] for stop in stops for length in range(1, len(stop)))))


def completed_stop(token_ids: list[int], stops: Sequence[str], decode: Decode) -> str | None:
    """The stop string that the last token completes."""
    if not stops:
        return None
    before, text = _ending(token_ids, stops, decode)
    known = len(before.rstrip("\ufffd"))
    ends = {
        at + len(stop): stop for stop in reversed(stops) if (at := text.find(stop, max(known - len(stop) + 1, 0))) >= 0
    }
    return ends[min(ends)] if ends else None
