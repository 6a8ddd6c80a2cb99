"""Where each message's text stands in the rendered tail.

The tail is rendered a second time with labels around each text. Tokens come from the first render only, so a
template that the labels mislead still gives exact tokens.
"""

import re
from collections.abc import Collection, Sequence

from msgspec import Struct

from turnbridge.chat import Message, Role
from turnbridge.render.markers import BODY
from turnbridge.render.template import Entry
from turnbridge.render.vocab import Span

LABEL = re.compile(rf"{BODY}([01])(\d{{8}})")
INLINE_REASONING = re.compile("(</?think>)")
CONTEXT_CHARS = 12
DISTINCT_CHARS = 80
"""A text this long is not in the output by chance."""


class Body(Struct, frozen=True):
    message: int
    part: int
    is_reasoning: bool
    """Templates drop old reasoning by design. Any other text must reach the output."""


class Labelled:
    def __init__(self, entries: Sequence[Entry], verbatim_roles: Collection[Role]) -> None:
        self.bodies: list[Body] = []
        self._texts: list[str] = []
        self._verbatim_roles = verbatim_roles
        self.entries = [self._entry(index, entry) for index, entry in enumerate(entries)]

    def find(self, text: str) -> list[tuple[Body, Span]] | None:
        """The same as `locate` with no second render, in the common case of one long text printed as it came."""
        if len(self._texts) != 1 or len(wanted := self._texts[0]) < DISTINCT_CHARS:
            return None
        at = text.find(wanted)
        return [(self.bodies[0], (at, at + len(wanted)))] if 0 <= at == text.rfind(wanted) else None

    def locate(self, labelled_text: str, text: str) -> list[tuple[Body, Span]]:
        """Each body that the template printed, in its order, with its place in `text`."""
        bare, *rest = LABEL.split(labelled_text)
        pieces, size = [bare], len(bare)
        starts: dict[str, int] = {}
        found = []
        for closes, number, piece in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
            if closes == "0":
                starts[number] = size
            else:
                found.append((self.bodies[int(number)], (starts.get(number, size), size)))
            pieces.append(piece)
            size += len(piece)
        bare = "".join(pieces)
        return found if bare == text else _search(found, bare, text)

    def _entry(self, index: int, entry: Entry) -> Entry:
        role, content = entry["role"], entry["content"]
        entry = dict(entry)
        if reasoning := entry.get("reasoning_content"):
            entry["reasoning_content"] = self._label(reasoning, Body(index, 0, True), verbatim=False)
        if isinstance(content, str):
            entry["content"] = self._text(content, role, index, 0)
        else:
            entry["content"] = [
                part | {"text": self._text(part["text"], role, index, number)} if "text" in part else part
                for number, part in enumerate(content)
            ]
        return entry

    def _text(self, text: str, role: Role, index: int, part: int) -> str:
        if role != "assistant" or "</think>" not in text:
            return self._label(text, Body(index, part, False), verbatim=role in self._verbatim_roles)
        pieces = INLINE_REASONING.split(text)  # as templates do, which would part a pair of labels
        for at in range(0, len(pieces), 2):
            pieces[at] = self._label(pieces[at], Body(index, part, at < len(pieces) - 1), verbatim=False)
        return "".join(pieces)

    def _label(self, text: str, body: Body, *, verbatim: bool) -> str:
        core = text.strip()
        if not core:
            return text
        start = 0 if verbatim else len(text) - len(text.lstrip())
        end = len(text) if verbatim else start + len(core)
        number = f"{len(self.bodies):08}"
        self.bodies.append(body)
        self._texts.append(text[start:end])
        return f"{text[:start]}{BODY}0{number}{text[start:end]}{BODY}1{number}{text[end:]}"


def _search(found: list[tuple[Body, Span]], bare: str, text: str) -> list[tuple[Body, Span]]:
    """The template acted on how a text starts or ends, so look for each body, after what came before it if possible."""
    moved, cursor = [], 0
    for body, (start, end) in found:
        wanted = bare[start:end].strip()
        before = bare[max(0, start - CONTEXT_CHARS) : start]
        at = text.find(before + wanted, max(0, cursor - len(before)))
        at = at + len(before) if at >= 0 else text.find(wanted, cursor)
        span = (at, at + len(wanted)) if at >= 0 else (cursor, cursor)
        moved.append((body, span))
        cursor = span[1]
    return moved


def part_origin(message: Message, part: int) -> str | None:
    return (
        (f"{message.origin}.content[{part}]" if len(message.parts) > 1 else message.origin) if message.origin else None
    )
