"""Text to token ids and back."""

import hashlib
import re
import secrets
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property, lru_cache
from itertools import accumulate, groupby, pairwise

import numpy as np
from tokenizers import AddedToken, Tokenizer, normalizers

from turnbridge.errors import ContextLengthExceeded, UnsupportedContent
from turnbridge.render.encoder import Encoder

Span = tuple[int, int]

CHUNK_CHARS = 1 << 15
SEAM_TOKENS = 32
"""More tokens than cutting a text in two can add."""
ROOMY_CHARS_PER_TOKEN = 6
"""Text with more characters than this for each token of room is counted in chunks before it is encoded."""
FEW_BREAKS = 256
"""With more, encoding the runs between them one by one would save nothing."""
_ASCII = "".join(map(chr, range(128)))


def random_marker() -> str:
    """A string to pass through a template, which no caller can guess and which never becomes a token.

    Digits survive JSON, escaping and changes of case. Only the first is a 9, so digits beside it cannot shift a match.
    """
    return "9" + "".join(secrets.choice("012345678") for _ in range(23))


BREAK = random_marker()
"""Put inside a token's spelling, it makes the encoder treat the spelling as ordinary text."""


def spelling_pattern(spellings: Collection[str], *, unfinished: bool = False) -> re.Pattern[str]:
    """Match the longest of `spellings`, and with `unfinished` also the start of one at the end of the text.

    The pattern is a trie, because some tokenizers have thousands of special tokens.
    """

    def branches(words: list[str], at_root: bool) -> str:
        options = [
            re.escape(first) + (branches([word[1:] for word in group], False) if first else "")
            for first, group in groupby(words, lambda word: word[:1])
        ]
        if unfinished and not at_root:
            options.append(r"\s*\Z")
        return options[0] if len(options) == 1 else f"(?:{'|'.join(options)})"

    return re.compile(branches(sorted(spellings, reverse=True), True) if spellings else "(?!)")


def is_markup(token: str) -> bool:
    """Whether an added token is a tag. Some tokenizers also add runs of whitespace and plain words."""
    return len(token) > 1 and not all(char.isalnum() or char.isspace() or char == "▁" for char in token)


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
        self._break_tokenizer = _break_tokenizer(tokenizer, added.values())
        self._true_ids = {self._break_tokenizer.token_to_id(spelling): id for spelling, id in self.added.items()}
        self.size = len(self._bytes)
        self._sizes = np.fromiter(map(len, self._bytes), np.int16)
        encoder = Encoder(tokenizer)
        self.encode, self._is_fast = encoder.encode, encoder.is_fast
        self._keeps_ascii = encoder.is_fast and _is_byte_level(tokenizer) and self.decode(self.encode(_ASCII)) == _ASCII

    @property
    def fingerprint(self) -> str:
        """A hash of what each id means, which is all that stored tokens depend on."""
        table = list(self._bytes)
        for spelling, id in self.added.items():  # as they are spelled, which is how stored rollouts have hashed them
            table[id] = spelling.encode()
        return hashlib.sha256(b"\xff\0".join(table)).hexdigest()

    def encode_spans(self, text: str, spans: Sequence[Span]) -> tuple[list[int], list[Span]]:
        """Encode `text`, without its `BREAK`s, and find the tokens that overlap each span of characters."""
        if (num_breaks := text.count(BREAK)) > (FEW_BREAKS if self._is_fast else 0):
            return self._encode_broken(text, spans)
        breaks = [match.start() for match in re.finditer(BREAK, text)] if num_breaks else []
        plain = text.replace(BREAK, "") if breaks else text
        ids = self._encode_around(text, breaks) if breaks else self.encode(text)
        # If the tokenizer normalised, stripped or added something, only its own offsets say where tokens are.
        if not (self._keeps_ascii and plain.isascii()) and b"".join(self.token_bytes(ids)) != plain.encode():
            if breaks:
                return self._encode_broken(text, spans)
            offsets = self._tokenizer.encode_batch([text], add_special_tokens=False)[0].offsets
            return ids, [_tokens_in(span, offsets, text) for span in spans]
        if breaks:
            moved = [at - len(BREAK) * bisect_left(breaks, at) for span in spans for at in span]
            spans = list(zip(moved[::2], moved[1::2], strict=True))
        ends = self._sizes.take(np.fromiter(ids, np.intp, len(ids))).cumsum().data
        spans = spans if plain.isascii() else _byte_spans(plain, spans)
        return ids, [(bisect_right(ends, start), bisect_left(ends, end) + bool(end)) for start, end in spans]

    def _encode_around(self, text: str, breaks: list[int]) -> list[int]:
        """Added tokens cut a text into runs that are encoded apart. Only a run with a `BREAK` takes the slow way."""
        cuts = [0, *(match.start() for match in self._added_pattern.finditer(text)), len(text)]
        ids, done = list[int](), 0
        for index in dict.fromkeys(bisect_right(cuts, at) for at in breaks):
            start, end = cuts[index - 1], cuts[index]
            ids += self.encode(text[done:start]) + self._encode_broken(text[start:end], [])[0]
            done = end
        return ids + self.encode(text[done:])

    @cached_property
    def _added_pattern(self) -> re.Pattern[str]:
        return spelling_pattern(self.added)

    def _encode_broken(self, text: str, spans: Sequence[Span]) -> tuple[list[int], list[Span]]:
        encoding = self._break_tokenizer.encode_batch([text], add_special_tokens=False)[0]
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
        """Refuse texts that hold more than `max_tokens`, without tokenising much more than that many."""
        if sum(map(len, texts)) <= max(CHUNK_CHARS, max_tokens * ROOMY_CHARS_PER_TOKEN):
            return
        at_least, count = 0, lru_cache(64)(self._least_tokens)  # the chunks of a long run of spaces are all alike
        for text in texts:
            for start in range(0, len(text), CHUNK_CHARS):
                at_least += count(text[start : start + CHUNK_CHARS])
                if at_least > max_tokens:
                    raise ContextLengthExceeded(
                        f"The messages hold at least {at_least} tokens, and the model's maximum context length "
                        f"leaves room for {max(max_tokens, 0)}.",
                        "messages",
                    )

    def _least_tokens(self, chunk: str) -> int:
        if BREAK not in chunk:
            return max(0, len(self.encode(chunk)) - SEAM_TOKENS)
        ids = self._break_tokenizer.encode_batch_fast([chunk], add_special_tokens=False)[0].ids
        return max(0, len(ids) - SEAM_TOKENS - 2 * len(BREAK))  # each end of the chunk may hold a part of one


def byte_alphabet() -> dict[int, int]:
    """GPT-2's stand-ins for the bytes that do not print."""
    printable = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    return {byte: char for char, byte in enumerate(sorted({*range(256)} - printable), start=256)}


def _is_byte_level(tokenizer: Tokenizer) -> bool:
    return "ByteLevel" in repr(tokenizer.decoder)


def _token_bytes(tokenizer: Tokenizer, added: dict[str, int]) -> list[bytes]:
    """Chat models spell tokens in one of two ways: GPT-2's alphabet of bytes, or SentencePiece's."""
    size = max([tokenizer.get_vocab_size(with_added_tokens=False), *(id + 1 for id in added.values())])
    spellings = (tokenizer.id_to_token(id) or "" for id in range(size))
    if _is_byte_level(tokenizer):
        moved = {char: byte for byte, char in byte_alphabet().items()}
        table = [spelling.translate(moved).encode("latin-1", "replace") for spelling in spellings]
    else:
        byte = re.compile("<0x[0-9A-F]{2}>")
        table = [bytes.fromhex(s[3:5]) if byte.fullmatch(s) else s.replace("▁", " ").encode() for s in spellings]
        added = {spelling: id for spelling, id in added.items() if spelling.strip("▁")}  # Gemma adds runs of spaces
    for spelling, id in added.items():
        table[id] = spelling.encode()
    return table


def _break_tokenizer(tokenizer: Tokenizer, added: Iterable[AddedToken]) -> Tokenizer:
    """A second tokenizer on the same model, which deletes each `BREAK` after it has looked for added tokens.

    So a spelling with a `BREAK` in it is encoded together with its neighbours, like any other text.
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
