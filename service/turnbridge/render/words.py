"""A quick path for ASCII text under the most common byte-level tokenizers, at about a third of the CPU.

These tokenizers cut text into words with one pattern and encode each word alone, so a word's ids can be remembered.
Most of the library's time goes to keeping offsets, which nobody needs here.
"""

import re
from collections.abc import Callable, Collection
from functools import lru_cache
from itertools import chain

import msgspec
from tokenizers import AddedToken, Tokenizer

from turnbridge.render.shield import spelling_pattern

_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n{L}{N}]?{word}+|{number}| ?[^\s{L}{M}{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_UNICODE = {"L": r"\p{L}", "N": r"\p{N}"}
_ASCII = {"L": "A-Za-z", "N": "0-9", "M": "", "word": "[A-Za-z]"}
ASCII_FORMS = {
    # Qwen2 and Qwen3, Qwen3.5, and Llama 3 and GLM.
    _PATTERN.format(**_UNICODE, M="", word=r"\p{L}", number=r"\p{N}"): "[0-9]",
    _PATTERN.format(**_UNICODE, M=r"\p{M}", word=r"[\p{L}\p{M}]", number=r"\p{N}"): "[0-9]",
    _PATTERN.format(**_UNICODE, M="", word=r"\p{L}", number=r"\p{N}{1,3}"): "[0-9]{1,3}",
}
"""Each known pattern, and how it matches a number. Otherwise they all act alike on ASCII."""

MAX_CHARS = 1 << 14
"""Longer text goes to the library, which lets other threads run meanwhile."""
MAX_WORD_CHARS = 100
MAX_WORDS = 1 << 15


def quick_encoder(
    tokenizer: Tokenizer, added: dict[int, AddedToken], alphabet: dict[int, int], encode: Callable[[str], list[int]]
) -> Callable[[str], list[int]]:
    """A function that always equals `encode`. `alphabet` maps bytes to the characters that the model spells them in."""
    number = ASCII_FORMS.get(_word_pattern(tokenizer, added.values()))
    if number is None:
        return encode
    words_of = re.compile(_PATTERN.format(**_ASCII, number=number), re.ASCII).findall
    added_ids = {token.content: id for id, token in added.items()}
    split = re.compile(f"({spelling_pattern(added_ids).pattern})").split
    model = tokenizer.model

    @lru_cache(MAX_WORDS)
    def word_ids(word: str) -> tuple[int, ...]:
        return tuple(token.id for token in model.tokenize(word.translate(alphabet)))

    def quick(text: str) -> list[int]:
        if len(text) > MAX_CHARS:
            return encode(text)
        ids: list[int] = []
        for at, piece in enumerate(split(text)):
            if at % 2:
                ids.append(added_ids[piece])
            elif piece.isascii() and max(map(len, words := words_of(piece)), default=0) <= MAX_WORD_CHARS:
                ids += chain.from_iterable(map(word_ids, words))
            else:
                ids += encode(piece)
        return ids

    return quick


def _word_pattern(tokenizer: Tokenizer, added: Collection[AddedToken]) -> str:
    """The tokenizer's pattern, if it does nothing else that could change ASCII text."""
    if any(token.lstrip or token.rstrip or token.single_word or token.normalized for token in added):
        return ""
    if repr(tokenizer.normalizer) not in ("None", "NFC()") or getattr(tokenizer.model, "dropout", True):
        return ""
    match tokenizer.pre_tokenizer and msgspec.json.decode(tokenizer.pre_tokenizer.__getstate__()):
        case {
            "pretokenizers": [
                {"type": "Split", "pattern": {"Regex": str(pattern)}, "behavior": "Isolated", "invert": False},
                {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False},
            ]
        }:
            return pattern
    return ""
