"""Keep what a caller wrote from becoming a control token, both before the template runs and after."""

from collections.abc import Collection
from functools import lru_cache, partial
from itertools import accumulate, pairwise
from typing import Any

import msgspec

from turnbridge.chat import Setup
from turnbridge.render.prompt.template import LITERAL, TOOL, MessageDict, Template, TemplateFailure
from turnbridge.render.vocab import BREAK, spelling_pattern

BLANK = "blank0000"
"""Replaces a caller's strings. It is also a valid call id for every template."""


class Escaper:
    """Puts a `BREAK` into each spelling of a set of added tokens.

    A spelling that the text leaves unfinished is broken too, since the next part or the template could finish it.
    """

    def __init__(self, spellings: Collection[str]) -> None:
        self.whole = spelling_pattern(spellings)
        self._pattern = spelling_pattern(spellings, unfinished=True)

    def text(self, text: str) -> str:
        pieces, done = [], 0
        while match := self._pattern.search(text, done):
            pieces.append(text[done : match.start() + 1])
            done = match.start() + 1
        return BREAK.join([*pieces, text[done:]]) if pieces else text

    def value(self, value: Any) -> Any:
        """Escape every string in a JSON value."""
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, list):
            return [self.value(item) for item in value]
        if isinstance(value, dict):
            return {self.text(key): self.value(item) for key, item in value.items()}
        return value


class EscapingTemplate:
    """Renders a template, and escapes each control token in the output that is not the template's own.

    Escaping the input is not enough. A template can delete a word from a text, change its case or put it in brackets,
    and so complete a control token. To tell the two kinds apart in one render, the tokens in the template's source are
    marked. A few templates also assemble tokens, as in `'<|' + role + '|>'`. Those show in a render with blank texts.
    """

    def __init__(self, template: Template, escaper: Escaper, trial: list[MessageDict]) -> None:
        """`trial` is a conversation, to check that the marks do not change what the template does."""
        self._control = escaper.whole
        mark = partial(self._control.sub, lambda match: LITERAL + match[0] + LITERAL)
        named = {
            name: mark(token) if isinstance(token, str) else token for name, token in template.named_tokens.items()
        }
        marked = Template(mark(template.source), named, template.apply)
        is_same = marked.try_render(trial, Setup()).replace(LITERAL, "") == template.try_render(trial, Setup())
        self._template = marked if is_same else template
        self._assembled = lru_cache(maxsize=64)(self._find_assembled)

    def render(self, entries: list[MessageDict], setup: Setup) -> str:
        text, unmarked = self._render(entries, setup)
        if not unmarked:
            return text
        flags = {key: value for key, value in setup.template_kwargs.items() if isinstance(value, int | float | None)}
        assembled = self._assembled(msgspec.json.encode((_blank(entries), len(setup.tools), flags)))
        if (found := [token for token in unmarked.values() if token in assembled]) != assembled:
            token = next((token for token in assembled if found.count(token) != assembled.count(token)), assembled[0])
            raise TemplateFailure(f"it makes the control token {token} from its text, the tools or template_kwargs")
        cuts = [start + 1 for start, token in unmarked.items() if token not in assembled]
        return BREAK.join(text[start:end] for start, end in pairwise([0, *cuts, len(text)]))

    def _render(self, entries: list[MessageDict], setup: Setup) -> tuple[str, dict[int, str]]:
        """The text without marks, and the control tokens in it that had none, by where they start."""
        pieces = self._template.render(entries, setup).split(LITERAL)
        ends = list(accumulate(map(len, pieces)))
        marked = dict(zip(ends[::2], ends[1::2], strict=False))
        text, unmarked, done = "".join(pieces), {}, 0
        while match := self._control.search(text, done):
            start, done = match.span()
            if marked.get(start) != done:
                unmarked[start], done = match[0], start + 1
        return text, unmarked

    def _find_assembled(self, blanked: bytes) -> list[str]:
        entries, num_tools, flags = msgspec.json.decode(blanked)
        return list(self._render(entries, Setup([TOOL] * num_tools, flags))[1].values())


def _blank(value: Any, key: str = "") -> Any:
    """Messages with the same roles, parts and calls, and none of the caller's text."""
    if key == "arguments":
        return "{}" if isinstance(value, str) else {}
    if isinstance(value, list):
        return [_blank(item) for item in value]
    if isinstance(value, dict):
        return {key: _blank(item, key) for key, item in value.items()}
    return value if key in ("role", "type") else BLANK if value.strip() else value[:1]
