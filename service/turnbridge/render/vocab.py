"""Text to token ids and back."""

import hashlib
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise

import numpy as np
from tokenizers import AddedToken, Tokenizer, normalizers

from turnbridge.errors import ContextLengthExceeded, UnsupportedContent
from turnbridge.render.markers import BREAK
from turnbridge.render.words import quick_encoder

Span = tuple[int, int]

CHUNK_CHARS = 1 << 15
SEAM_TOKENS = 32
"""More tokens than cutting a text in two can add."""
ROOMY_CHARS_PER_TOKEN = 6


class Vocab:
    """A tokenizer, configured once so that threads can share it, and the bytes of each of its tokens."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        tokenizer.no_truncation()
        tokenizer.no_padding()
        added = dict(sorted(tokenizer.get_added_tokens_decoder().items()))
        self.added: dict[str, int] = {token.content: id for id, token in added.items()}
        self.special = frozenset(token.content for token in added.values() if token.special)
        self._tokenizer = tokenizer
        self._bytes = _token_bytes(tokenizer, self.added)
        self._mending = _mending_tokenizer(tokenizer, added.values())
        self._true_ids = {self._mending.token_to_id(spelling): id for spelling, id in self.added.items()}
        self.size = len(self._bytes)
        self._sizes = np.fromiter(map(len, self._bytes), np.int16)
        self._quick = quick_encoder(tokenizer, added, _byte_alphabet(), self._encode)
        self.encode = self._quick or self._encode

    @property
    def fingerprint(self) -> str:
        """A hash of what each id means, which is all that stored tokens depend on."""
        return hashlib.sha256(b"\xff\0".join(self._bytes)).hexdigest()

    def _encode(self, text: str) -> list[int]:
        ids: list[int] = self._tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids
        return ids

    def encode_spans(self, text: str, spans: Sequence[Span]) -> tuple[list[int], list[Span]]:
        """Encode `text`, without its `BREAK`s, and find the tokens that overlap each span of characters."""
        if BREAK in text:
            return self._encode_broken(text, spans)
        ids = self.encode(text)
        # Unless it is known not to, the tokenizer may have normalised, stripped or added something.
        if not (self._quick and text.isascii()) and b"".join(self.token_bytes(ids)) != text.encode():
            offsets = self._tokenizer.encode_batch([text], add_special_tokens=False)[0].offsets
            return ids, [_tokens_in(span, offsets, text) for span in spans]
        ends = self._sizes.take(np.fromiter(ids, np.intp, len(ids))).cumsum().data
        spans = spans if text.isascii() else _byte_spans(text, spans)
        return ids, [(bisect_right(ends, start), bisect_left(ends, end) + bool(end)) for start, end in spans]

    def _encode_broken(self, text: str, spans: Sequence[Span]) -> tuple[list[int], list[Span]]:
        encoding = self._mending.encode_batch([text], add_special_tokens=False)[0]
        ids, offsets = encoding.ids, encoding.offsets
        for at in [at for at, id in enumerate(ids) if id in self._true_ids]:
            ids[at] = self._true_ids[ids[at]]
            if BREAK in text[slice(*offsets[at])]:
                raise UnsupportedContent(
                    f"{self.decode([ids[at]])} cannot stay text: this tokenizer merges its characters into the token.",
                    "messages",
                )
        return ids, [_tokens_in(span, offsets, text) for span in spans]

    def token_bytes(self, ids: Sequence[int]) -> list[bytes]:
        """A model's embedding table is often padded, and it can sample the padding. Those ids have no bytes."""
        table = self._bytes
        try:
            return [table[id] for id in ids]
        except IndexError:
            return [table[id] if id < self.size else b"" for id in ids]

    def decode(self, ids: Sequence[int]) -> str:
        return b"".join(self.token_bytes(ids)).decode(errors="replace")

    def ensure_room(self, texts: Sequence[str], max_tokens: int) -> None:
        """Refuse texts that cannot fit, having tokenised little more than would."""
        if sum(map(len, texts)) <= max(CHUNK_CHARS, max_tokens * ROOMY_CHARS_PER_TOKEN):
            return
        at_least = 0
        for text in texts:
            for start in range(0, len(text), CHUNK_CHARS):
                chunk = text[start : start + CHUNK_CHARS].replace(BREAK, "")
                at_least += max(0, len(self.encode(chunk)) - SEAM_TOKENS)
                if at_least > max_tokens:
                    raise ContextLengthExceeded(
                        f"The messages hold at least {at_least} tokens, and the model's maximum context length "
                        f"leaves room for {max(max_tokens, 0)}.",
                        "messages",
                    )


def _byte_alphabet() -> dict[int, int]:
    """GPT-2's stand-ins for the bytes that do not print."""
    printable = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    return {byte: char for char, byte in enumerate(sorted({*range(256)} - printable), start=256)}


def _token_bytes(tokenizer: Tokenizer, added: dict[str, int]) -> list[bytes]:
    """Chat models spell tokens in one of two ways: GPT-2's alphabet of bytes, or SentencePiece's."""
    size = max([tokenizer.get_vocab_size(with_added_tokens=False), *(id + 1 for id in added.values())])
    spellings = (tokenizer.id_to_token(id) or "" for id in range(size))
    if "ByteLevel" in repr(tokenizer.decoder):
        moved = {char: byte for byte, char in _byte_alphabet().items()}
        table = [spelling.translate(moved).encode("latin-1", "replace") for spelling in spellings]
    else:
        byte = re.compile("<0x[0-9A-F]{2}>")
        table = [bytes.fromhex(s[3:5]) if byte.fullmatch(s) else s.replace("▁", " ").encode() for s in spellings]
    for spelling, id in added.items():
        table[id] = spelling.encode()
    return table


def _mending_tokenizer(tokenizer: Tokenizer, added: Iterable[AddedToken]) -> Tokenizer:
    """A twin, sharing the model, that deletes each `BREAK` after it has looked for added tokens.

    A broken spelling thus merges with its neighbours like any other text.
    """
    twin = Tokenizer(tokenizer.model)
    steps = [normalizers.Replace(BREAK, ""), tokenizer.normalizer]
    twin.normalizer = normalizers.Sequence([step for step in steps if step is not None])
    twin.pre_tokenizer = tokenizer.pre_tokenizer
    twin.add_tokens(
        [
            AddedToken(t.content, single_word=t.single_word, lstrip=t.lstrip, rstrip=t.rstrip, normalized=False)
            for t in added
        ]
    )
    return twin


def _tokens_in(span: Span, offsets: list[Span], text: str) -> Span:
    start, end = span
    first, last = bisect_right(offsets, start, key=lambda o: o[1]), bisect_left(offsets, end, key=lambda o: o[0])
    # A role's token can swallow the whitespace after it, which does not make it part of the span.
    if first < last and text[offsets[first][0] : start].strip() and text[start : offsets[first][1]].isspace():
        first += 1
    return first, last


def _byte_spans(text: str, spans: Sequence[Span]) -> list[Span]:
    points = sorted({0, *(point for span in spans for point in span)})
    sizes = accumulate((len(text[start:end].encode()) for start, end in pairwise(points)), initial=0)
    at = dict(zip(points, sizes, strict=True))
    return [(at[start], at[end]) for start, end in spans]
