"""Sampled token ids to a reply, whole or as they stream."""

import codecs
from collections.abc import Collection, Sequence

from msgspec import structs

from turnbridge.chat import Setup
from turnbridge.render.replies import ReplyFormat
from turnbridge.render.scanner import Scanner
from turnbridge.render.types import Reply, Tail, TextDelta
from turnbridge.render.vocab import Vocab


class ReplyParser:
    """The deltas joined are the reply, and neither depends on how the ids were split.

    Only the engine's stop reason says whether the last token or a stop string ended the reply, so both are held back.
    """

    def __init__(
        self,
        vocab: Vocab,
        format: ReplyFormat,
        stop_ids: Collection[int],
        setup: Setup,
        tail: Tail,
        stops: Sequence[str],
    ) -> None:
        self._vocab = vocab
        self._markup_ids = format.markup_ids
        self._stop_ids = stop_ids
        self._stops = stops
        self._carry = tail.carry
        self._scanner = Scanner(format, setup.tools, tail.in_reasoning)
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._last: list[int] = []
        self._held = ""
        self._num_chars = 0

    def feed(self, token_ids: list[int]) -> TextDelta:
        ids = self._last + token_ids
        self._last = ids[-1:]
        text = self._held + self._decode(ids[:-1])
        free = min((_stop_start(text, stop) for stop in self._stops), default=len(text))
        self._held = text[free:]
        return self._scanner.feed(text[:free])

    def finish(self, stop_reason: int | str | None, cut: bool) -> tuple[Reply, TextDelta]:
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
                text, end = text[: at + len(stop_reason)], at

        scanner = self._scanner
        delta = scanner.finish(text[:end], text[end:])
        carry = structs.replace(self._carry, stop_token=last if closed else None)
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
