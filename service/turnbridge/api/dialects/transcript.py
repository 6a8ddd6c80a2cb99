"""A history's items as the messages that a chat template takes."""

import re
from collections.abc import Iterable
from functools import lru_cache

from msgspec import structs

from turnbridge.chat import Message, Setup
from turnbridge.errors import BridgeError
from turnbridge.render import Renderer

_BILLING_LINE = re.compile(r"x-anthropic-billing-header:[^\n]*\n*")


class Transcript:
    def __init__(self, *, at_root: bool, joins_replies: bool, takes_later_system: bool) -> None:
        self.messages: list[Message] = []
        self.num_items: list[int] = []
        """For each message, how many items had been read when it was whole."""
        self._at_root = at_root
        self._joins_replies = joins_replies
        self._takes_later_system = takes_later_system

    def extend(self, messages: Iterable[Message], num_items: int = 0) -> None:
        for message in messages:
            if (settled := self._settle(message)) is not None:
                self.messages.append(settled)
                self.num_items.append(num_items)

    def _settle(self, message: Message) -> Message | None:
        """May take back the last message, to return it joined with this one."""
        follows_its_like = bool(self.messages) and self.messages[-1].role == message.role
        if message.role == "assistant" and self._joins_replies and follows_its_like:
            return _joined(self._pop(), message)
        if message.role != "system":
            return message
        if (system := without_billing_line(message)) is None:
            return None
        if self._takes_later_system or (self._at_root and not self.messages):
            return system
        return _joined(_spaced(self._pop()), system) if follows_its_like else structs.replace(system, role="user")

    def _pop(self) -> Message:
        self.num_items.pop()
        return self.messages.pop()


def _joined(first: Message, second: Message) -> Message:
    reasoning = (first.reasoning or "") + (second.reasoning or "") or None
    return structs.replace(
        first, parts=first.parts + second.parts, reasoning=reasoning, calls=first.calls + second.calls
    )


def _spaced(system: Message) -> Message:
    """Many templates put nothing between parts."""
    match system.parts:
        case (*earlier, str(last)):
            return structs.replace(system, parts=(*earlier, last + "\n\n"))
    return system


def without_billing_line(system: Message) -> Message | None:
    """Claude Code opens its system prompt with a line that changes on each request. None if that was all."""
    match system.parts:
        case (str(first), *rest) if line := _BILLING_LINE.match(first):
            parts = (first[line.end() :], *rest) if line.end() < len(first) else tuple(rest)
            return structs.replace(system, parts=parts) if parts else None
    return system


@lru_cache(maxsize=8)
def takes_later_system(renderer: Renderer) -> bool:
    """Whether the template prints a system message that is not the first message."""
    system, user, reply = Message("system", ("Be brief.",)), Message("user", ("Hi.",)), Message("assistant", ("Yes.",))
    try:
        renderer.render(Setup(), [system, system, user, reply, system, user], None, max_tokens=2**31)
    except BridgeError:
        return False
    return True
