"""A history's items as the messages that a chat template takes."""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import groupby

from msgspec import structs

from turnbridge.chat import Message, Setup, join_messages
from turnbridge.errors import BridgeError
from turnbridge.render import Renderer

_BILLING_LINE = re.compile(r"x-anthropic-billing-header:[^\n]*\n*")


Line = tuple[Message, int]
"""A message, and the number of the last item that it came from."""


def transcribe(lines: Iterable[Line], *, at_root: bool, joins_replies: bool, later_system: bool) -> Iterator[Line]:
    """Without `later_system`, leading system messages become one, and any other becomes a user message."""
    kept = ((message, end) for sent, end in lines if (message := without_billing_line(sent)))
    for number, (role, run) in enumerate(groupby(kept, lambda line: line[0].role)):
        if role == "assistant" and joins_replies:
            yield _joined(list(run))
        elif role != "system" or later_system:
            yield from run
        elif at_root and number == 0:
            *earlier, last = run
            yield _joined([*((_spaced(message), end) for message, end in earlier), last])
        else:
            yield from ((structs.replace(message, role="user"), end) for message, end in run)


def _joined(run: list[Line]) -> Line:
    return join_messages([message for message, _ in run]), run[-1][1]


def _spaced(system: Message) -> Message:
    """With a blank line at its end, since many templates put nothing between parts."""
    match system.parts:
        case (*earlier, str(last)):
            return structs.replace(system, parts=(*earlier, last + "\n\n"))
    return system


def without_billing_line(message: Message) -> Message | None:
    """Claude Code opens its system prompt with a line that changes on each request. None if that was all."""
    match message.role, message.parts:
        case "system", (str(first), *rest) if line := _BILLING_LINE.match(first):
            parts = (first[line.end() :], *rest) if line.end() < len(first) else tuple(rest)
            return structs.replace(message, parts=parts) if parts else None
    return message


@lru_cache(maxsize=8)
def takes_later_system(renderer: Renderer) -> bool:
    """Whether the template prints a system message that is not the first message."""
    system, user, reply = Message("system", ("Be brief.",)), Message("user", ("Hi.",)), Message("assistant", ("Yes.",))
    try:
        renderer.render(Setup(), [system, system, user, reply, system, user], None, max_tokens=2**31)
    except BridgeError:
        return False
    return True
