"""Sampled token ids to a reply, whole or as they stream.

transformers' own parser cannot go on after a malformed call, and does not say whether a call was closed.
"""

import codecs
import sys
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any

import regex
from msgspec import structs

from turnbridge.chat import Call, Message, Setup
from turnbridge.render.reply.calls import MalformedCall, Tools, read_calls
from turnbridge.render.reply.syntax import Delimiter, Kind, Region, ReplySyntax
from turnbridge.render.types import Reply, Tail
from turnbridge.render.vocab import Vocab
from turnbridge.wire.tokens import ToolCallError, TurnDelta

MAX_TAGS_IN_VALUE = 16
"""How many closing tags one argument may hold. Each has the argument read again, and a model can repeat one forever."""
MAX_PIECES = 256
"""A streamed text is joined after this many, since each piece is an object of some 60 bytes."""


class ReplyParser:
    """The deltas joined are the reply, and neither depends on how the ids were split.

    Only the engine's stop reason says whether the last token or a stop string ended the reply, so both are held back.
    """

    def __init__(
        self,
        vocab: Vocab,
        syntax: ReplySyntax,
        stop_ids: Collection[int],
        setup: Setup,
        tail: Tail,
        stops: Sequence[str],
        keeps_stop: bool,
    ) -> None:
        self._vocab = vocab
        self._markup_ids = syntax.markup_ids
        self._stop_ids = stop_ids
        self._stops, self._keeps_stop = stops, keeps_stop
        self._tail = tail
        self._num_ids = 0
        self._scanner = Scanner(syntax, setup.tools, tail.in_reasoning)
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._last: list[int] = []
        self._held = ""
        self._num_chars = 0

    def resume(self, token_ids: list[int]) -> None:
        """Reads the start of the reply, which stands in the prompt."""
        self._num_ids = len(token_ids)
        self._scanner.feed(self._decode(token_ids))

    def forget(self, known: Message) -> None:
        """Leaves what was read so far out of the reply, since the caller has it as `known`."""
        self._scanner.forget_output(known)

    def feed(self, token_ids: list[int], *, goes_on: bool = False) -> TurnDelta:
        """`goes_on` says that the last of these tokens does not end the reply, so it need not be held back."""
        return self._scanner.feed(self._free_text(token_ids, goes_on))

    def add(self, token_ids: list[int]) -> None:
        """Like `feed`, for a reply that is not streamed. Its text is then scanned only once, by `finish`."""
        self._scanner.add(self._free_text(token_ids, goes_on=False))

    def _free_text(self, token_ids: list[int], goes_on: bool) -> str:
        self._num_ids += len(token_ids)
        ids = self._last + token_ids
        self._last = [] if goes_on else ids[-1:]
        text = self._held + self._decode(ids if goes_on else ids[:-1])
        free = min((_stop_start(text, stop) for stop in self._stops), default=len(text))
        self._held = text[free:]
        return text[:free]

    def finish(self, stop_reason: int | str | None, cut: bool) -> tuple[Reply, TurnDelta]:
        last = self._last[0] if self._last else None
        closed = last in self._stop_ids
        if closed or (not cut and last is not None and last == stop_reason):
            text = self._held + self._flush()
            end = len(text)
            text += self._decode(self._last)
        else:
            text = self._held + self._decode(self._last) + self._flush()
            end = len(text)
        if isinstance(stop_reason, str) and stop_reason in self._stops:
            # The engine stops at the first one that the last token completes. It can have run past earlier ones.
            at = text.find(stop_reason, max(0, len(self._held) - len(stop_reason) + 1))
            at = at if at >= 0 else text.rfind(stop_reason)
            if 0 <= at < end:
                end = at + len(stop_reason) * self._keeps_stop

        scanner = self._scanner
        delta = scanner.finish(text[:end], text[end:])
        left_open = scanner.region.kind == "reasoning" and not closed
        carry = structs.replace(
            self._tail.carry,
            stop_token=last if closed else None,
            open_reasoning=left_open,
            num_open=0 if closed else self._num_ids,
            began_in_reasoning=self._tail.in_reasoning and not closed,
        )
        reply = Reply(
            scanner.content.text, scanner.reasoning.text or None, tuple(scanner.calls), tuple(scanner.errors), carry
        )
        return reply, delta

    def _decode(self, ids: list[int]) -> str:
        """Decode, and tell the scanner where markup tokens stand."""
        pieces = self._vocab.token_bytes(ids)
        if self._markup_ids.keys().isdisjoint(ids):
            return self._text(pieces)
        texts, start = [], 0
        for at in [at for at, id in enumerate(ids) if id in self._markup_ids]:
            texts.append(self._text(pieces[start : at + 1]))
            self._scanner.markup_at.add(self._num_chars - len(self._markup_ids[ids[at]]))
            start = at + 1
        return "".join(texts) + self._text(pieces[start:])

    def _text(self, pieces: list[bytes], final: bool = False) -> str:
        text = self._utf8.decode(b"".join(pieces), final)
        self._num_chars += len(text)
        return text

    def _flush(self) -> str:
        return self._text([], final=True)


def _stop_start(text: str, stop: str) -> int:
    """Where the last `stop` starts, or else where one could be starting at the end of the text."""
    if (at := text.rfind(stop)) >= 0:
        return at
    at = max(0, len(text) - len(stop) + 1)
    while (at := text.find(stop[:1], at)) >= 0:
        if stop.startswith(text[at:]):
            return at
        at += 1
    return len(text)


class TextBuffer:
    """Text that grows. Whitespace beside markup belongs to the markup, unless it separates two runs of text."""

    def __init__(self) -> None:
        self._pieces: list[str] = []
        self._taken = 0
        self._space = ""
        self._after_markup = False
        self._skips_space = False

    def add(self, text: str) -> None:
        if self._skips_space:
            text = text.lstrip()
        if core := text.rstrip():
            self._pieces.append(self._space + core)
            self._space = text[len(core) :]
            self._after_markup = self._skips_space = False
        else:
            self._space += text

    def markup(self) -> None:
        self._after_markup = True
        self._skips_space = bool(self._space) or not self._pieces
        if not self._pieces:
            self._space = ""

    def end(self) -> None:
        if not self._after_markup:
            self._pieces.append(self._space)

    def forget(self, *, keeps_space: bool) -> None:
        """Drops the text so far. What follows is still read as coming after it."""
        self._pieces = [""] if self._pieces else []
        self._taken, self._space = 0, self._space if keeps_space else ""

    def take(self) -> str:
        """What has been settled since the last time."""
        fresh = "".join(self._pieces[self._taken :])
        if len(self._pieces) > MAX_PIECES:
            self._pieces = [self.text]
        self._taken = len(self._pieces)
        return fresh

    @property
    def text(self) -> str:
        return "".join(self._pieces)


class Scanner:
    """Sorts a reply's text into content, reasoning and tool calls as it arrives."""

    def __init__(self, syntax: ReplySyntax, tools: list[dict[str, Any]], in_reasoning: bool) -> None:
        self.content, self.reasoning = TextBuffer(), TextBuffer()
        self.calls: list[Call] = []
        self.errors: list[ToolCallError] = []
        self.markup_at: set[int] = set()
        """Where in the text a markup token was sampled as itself."""
        self._syntax = syntax
        self._tools = tools
        self._openable = syntax.regions if tools else syntax.text_regions
        self.region = syntax.reasoning if in_reasoning and syntax.reasoning else syntax.outside
        self._opening: regex.Match[str] | None = None
        self._text = ""
        self._done = 0
        self._last_value = 0
        """Where the last value that `_in_value` saw starts, so that it need not read the earlier ones again."""
        self._runs: list[tuple[Kind, int, int]] = []
        """The kind, start and end of the text in each region so far."""
        self._floor, self._limit = 0, sys.maxsize
        """Text before the first is a prefill, and text after the second is a stop string. Neither is output."""
        if in_reasoning:
            self._at_markup()

    @cached_property
    def _schemas(self) -> Tools:
        return Tools(self._tools)

    def add(self, text: str) -> None:
        # CPython extends a string in place, without a copy, only while a local variable alone holds it.
        whole, self._text = self._text, ""
        whole += text
        self._text = whole

    def feed(self, text: str) -> TurnDelta:
        if text:
            self.add(text)
            self._scan(final=False)
        return self._take()

    def forget_output(self, known: Message) -> None:
        """Whitespace at the end that `known` lacks is still to be given out."""
        self.content.forget(keeps_space=not known.text[-1:].isspace())
        self.reasoning.forget(keeps_space=not (known.reasoning or "")[-1:].isspace())
        self.calls, self.errors, self._floor = [], [], len(self._text)

    def finish(self, text: str, ending: str) -> TurnDelta:
        """`ending` is what was sampled from the stop token or string on. It can close a region, but is not its text."""
        self._limit = len(self._text) + len(text)
        self._text += text + ending
        self._scan(final=True)
        if self.region.kind == "calls" and self._opening:
            if self.region.close is None:
                self._end_calls(self._opening, None)
            else:
                self._keep_as_text(self._opening.start(), len(self._text), "The tool call was not closed.")
        if self._tools and all(error.kind != "malformed" for error in self.errors):
            self._end_run(len(self._text))
            if detail := self._lost_call():
                self.errors.append(ToolCallError("malformed", detail))
        self.content.end()
        return self._take()

    def _take(self) -> TurnDelta:
        """The text that has been settled since the last time. The caller adds the tokens."""
        return TurnDelta([], [], self.reasoning.take(), self.content.take())

    def _scan(self, final: bool) -> None:
        # A model can repeat a tag thousands of times, so no search is made again while its answer still lies ahead.
        matches: dict[Delimiter, regex.Match[str] | None] = {}
        unsettled: dict[Delimiter, int] = {}
        while True:
            watched = self._watched()
            for each, _ in watched:
                if each not in matches or ((known := matches[each]) and known.start() <= self._done):
                    matches[each] = self._find(each)
                if unsettled.get(each, -1) < self._done:
                    unsettled[each] = len(self._text) if final else self._unsettled(each)
            settled = min((unsettled[each] for each, _ in watched), default=len(self._text))
            found = [(match, region) for each, region in watched if (match := matches[each])]
            match, region = min(found, key=lambda f: (f[0].start(), -f[0].end()), default=(None, self.region))
            if match is None or (not final and match.start() >= settled):
                self._pass(settled)
                return
            self._pass(match.start())
            self._end_run(match.start())
            if self.region.kind == "calls" and self._opening:
                self._end_calls(self._opening, match)
            elif region.kind != "calls":
                self._at_markup()
            self.region, self._opening, self._done = region, match, match.end()

    def _watched(self) -> list[tuple[Delimiter, Region]]:
        """The delimiters that can come next, and the region that each leads to."""
        outside = self._syntax.outside
        watched = [(self.region.close, outside)] if self.region.close else []
        if self.region is outside:
            watched += [(region.open, region) for region in self._openable if region.open]
        return watched

    def _unsettled(self, delimiter: Delimiter) -> int:
        partial = delimiter.unsettled.search(self._text, self._done, partial=True)
        return partial.start() if partial else len(self._text)

    def _find(self, delimiter: Delimiter) -> regex.Match[str] | None:
        start = self._done
        while start <= len(self._text) and (match := delimiter.pattern.search(self._text, start)):
            spelled = self._syntax.markup.finditer(self._text, *match.span())
            # A region that opened and closed on empty matches must not open there again, or the scan would loop.
            stuck = self.region is self._syntax.outside and self._opening and self._opening.end() == match.end()
            if not stuck and all(token.start() in self.markup_at for token in spelled) and not self._in_value(match):
                return match
            start = match.start() + 1
        return None

    def _in_value(self, close: regex.Match[str]) -> bool:
        """Whether this closing tag stands inside an argument of the open call. At the start of a line it never does."""
        if not (self.region.value and self._opening) or self._text[close.start() - 1] == "\n":
            return False
        start = max(self._last_value, self._opening.end())
        for value in self.region.value.finditer(self._text, start, close.start(), partial=True):
            self._last_value = value.start()
            if value.partial or value.lastgroup == "unended":
                return bool(value[0]) and len(close.re.findall(value[0])) < MAX_TAGS_IN_VALUE
        return False

    def _end_run(self, end: int) -> None:
        self._runs.append((self.region.kind, self._opening.end() if self._opening else 0, end))

    def _pass(self, end: int) -> None:
        if self.region.kind != "calls":
            buffer = self.reasoning if self.region.kind == "reasoning" else self.content
            buffer.add(self._slice(max(self._done, self._floor), end))
        self._done = end

    def _slice(self, start: int, end: int) -> str:
        return self._text[start : min(end, self._limit)]

    def _at_markup(self) -> None:
        self.content.markup()
        self.reasoning.markup()

    def _end_calls(self, opening: regex.Match[str], closing: regex.Match[str] | None) -> None:
        start, end = closing.span() if closing else (len(self._text), len(self._text))
        if min(end, self._limit) <= self._floor:  # it was whole in the prefill, and has been given out
            self._at_markup()
            return
        groups = [match.groupdict() for match in (opening, closing) if match]
        captures = {name: text for group in groups for name, text in group.items() if text is not None}
        try:
            calls, errors = read_calls(
                self._slice(opening.end(), start), self.region, self._syntax.call_separator, captures, self._schemas
            )
        except MalformedCall as error:
            self._keep_as_text(opening.start(), end, str(error))
        else:
            self.calls += calls
            self.errors += errors
            self._at_markup()

    def _keep_as_text(self, start: int, end: int, detail: str) -> None:
        self.content.add(self._slice(max(start, self._floor), end))
        self.errors.append(ToolCallError("malformed", detail))

    def _lost_call(self) -> str | None:
        """Look for a call that opened no region: it lost a tag, or it stands in reasoning that nothing follows."""
        is_answered = False
        for kind, start, end in reversed(self._runs):
            if kind == "reasoning":
                is_draft = is_answered and not self._syntax.call_ends_reasoning
                if not is_draft and self._holds_call(start, end):
                    return "The tool call is inside the reasoning."
            elif kind == "content" and self._holds_call(start, end):
                return "A tool call's tags are missing or out of place."
            elif self._slice(start, end).strip() or kind == "calls":
                is_answered = True
        return None

    def _holds_call(self, start: int, end: int) -> bool:
        syntax, text = self._syntax, self._slice(start, end)
        tokens = syntax.markup.finditer(text)
        if any(token[0] in syntax.call_markup and start + token.start() in self.markup_at for token in tokens):
            return True
        # An opening tag that is left here was spelled in ordinary tokens, so the model is quoting a call.
        is_quoted = any(opener in text for opener in syntax.call_openers)
        return bool(syntax.stray_call and not is_quoted and syntax.stray_call.search(self._text, start, end))
