"""The tags that divide a model's replies into reasoning, content and calls, from a `response_template`."""

from typing import Any, Literal

import regex
from msgspec import Struct

from turnbridge.errors import StartupError
from turnbridge.render.profile import Profile
from turnbridge.render.reply.response_template import Field, read_fields
from turnbridge.render.vocab import is_markup, spelling_pattern

Kind = Literal["content", "reasoning", "calls"]
KINDS: dict[str, Kind] = {
    "reasoning_content": "reasoning",
    "reasoning": "reasoning",
    "thinking": "reasoning",
    "tool_calls": "calls",
}
THINK_TAGS = (regex.compile("<think>"), regex.compile("</think>"))


class Delimiter(Struct, frozen=True, eq=False):
    pattern: regex.Pattern[str]
    unsettled: regex.Pattern[str]
    """Matches only partially, at the first place where a match of `pattern` could still begin or grow."""

    @classmethod
    def of(cls, pattern: regex.Pattern[str]) -> "Delimiter":
        # No character is in this class. Older versions of regex take `[^\s\S]` to hold them all.
        return cls(pattern, regex.compile(rf"(?:{pattern.pattern})[^\x00-\U0010ffff]", pattern.flags))


class Region(Struct, frozen=True):
    kind: Kind
    open: Delimiter | None
    """None for the region that holds whatever no other claims."""
    close: Delimiter | None
    field: Field | None = None
    value: regex.Pattern[str] | None = None
    """Matches one string or tagged argument of a call. A closing tag inside one is part of it."""


class ReplySyntax:
    def __init__(self, profile: Profile, added: dict[str, int]) -> None:
        regions = [_region(name, field) for name, field in _fields(profile.response_template).items()]
        self.outside = next((region for region in regions if region.open is None), Region("content", None, None))
        self.regions = [region for region in regions if region.open is not None]
        self.text_regions = [region for region in self.regions if region.kind != "calls"]
        self.reasoning = next((region for region in self.regions if region.kind == "reasoning"), None)
        self.parses_calls = len(self.text_regions) < len(self.regions)
        self.call_openers = [token for token in profile.call_openers if token in added]

        self.stray_call = _compile(profile.stray_call, "stray_call")
        self.call_separator = _compile(profile.call_separator, "call_separator")

        in_text = _tags([self.outside, *self.text_regions])
        in_calls = _tags([region for region in regions if region.kind == "calls"]) + "\0".join(self.call_openers)
        tags = in_text + in_calls
        self.markup_ids = {id: token for token, id in added.items() if is_markup(token) and token in tags}
        """The added tokens that delimiters are made of. Spelled in ordinary tokens, they are only text."""
        self.markup = spelling_pattern(self.markup_ids.values())
        self.call_markup = tuple(token for token in self.markup_ids.values() if token not in in_text)
        closers = self.reasoning and self.reasoning.field and self.reasoning.field.close_literals
        self.call_ends_reasoning = any(tag in in_calls for tag in closers or ())
        """Whether calls and reasoning end in the same tag, so that reasoning which lost its own takes in a call."""

    @property
    def reasoning_tags(self) -> tuple[str, str] | None:
        """What opens and closes reasoning, where those are plain text and not patterns."""
        field = self.reasoning and self.reasoning.field
        if field and field.open_literals and field.close_literals:
            return field.open_literals[0], field.close_literals[0]
        return None

    @property
    def open_reasoning(self) -> regex.Pattern[str]:
        """Matches in a text that opens reasoning and does not close it."""
        own = self.reasoning
        open, close = (
            tag.pattern.pattern if tag else "(?!)" for tag in ((own.open, own.close) if own else (None, None))
        )
        return regex.compile(f"(?:{open})(?!.*?(?:{close}))", regex.DOTALL)

    def split_reasoning(self, text: str) -> tuple[str | None, str]:
        """Split reasoning off the start of a caller's text. Its opening tag is missing if the prompt held it."""
        own = self.reasoning
        tags = [(own.open.pattern, own.close.pattern)] if own and own.open and own.close else []
        for open, close in [*tags, THINK_TAGS]:
            opened = open.match(text, len(text) - len(text.lstrip()))
            closed = close.search(text, opened.end() if opened else 0)
            if opened or (closed and closed[0] and not open.search(text, 0, closed.start())):
                reasoning = text[opened.end() if opened else 0 : closed.start() if closed else None]
                return reasoning.strip() or None, text[closed.end() :].lstrip() if closed else ""
        return None, text


def _fields(response_template: dict[str, Any]) -> dict[str, Field]:
    try:
        return read_fields(response_template) if response_template else {}
    except ValueError as error:
        raise StartupError(f"The response_template is not valid: {error}") from error


def _region(name: str, field: Field) -> Region:
    open, close = (pattern and Delimiter.of(pattern) for pattern in field.patterns)
    kind = KINDS.get(name, "content")
    return Region(kind, open, close, field, _value_pattern(field) if kind == "calls" else None)


def _value_pattern(field: Field) -> regex.Pattern[str] | None:
    if field.content == "xml-inline":
        return _compile(field.content_args.get("tag_pattern"), "tag_pattern")
    # A string that has no end yet matches too, or a search would start again inside it.
    unended = r"(?P<unended>\Z)"
    quotes = {"json": '"', "python-call-list": "\"'"}.get(field.content, "")
    strings = [rf"{quote}(?:[^{quote}\\\n]++|\\.?)*+(?:[{quote}\n]|{unended})" for quote in quotes]
    for delimiters in field.content_args.get("string_delims", ()):
        open, close = map(regex.escape, delimiters)
        strings.append(f"{open}(?:(?!{close}).)*+(?:{close}|{unended})")
    return _compile("|".join(strings), "string_delims")


def _compile(pattern: str | None, key: str) -> regex.Pattern[str] | None:
    try:
        return regex.compile(pattern, regex.DOTALL) if pattern else None
    except regex.error as error:
        raise StartupError(f"The profile's {key} is not a valid pattern: {error}") from error


def _tags(regions: list[Region]) -> str:
    """The regions' delimiters as one text, in which to look for the spelling of a token."""
    patterns = [tag.pattern.pattern for region in regions for tag in (region.open, region.close) if tag]
    return "".join(pattern.replace("\\", "") + "\0" for pattern in patterns)
