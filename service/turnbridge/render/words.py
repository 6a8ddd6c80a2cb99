"""A quick path for ASCII text under the most common byte-level tokenizers, at about a third of the CPU.

These tokenizers cut text into words with one pattern and encode each word alone, so a word's ids can be remembered.
Most of the library's time goes to keeping offsets, which nobody needs here.
"""

import re
from collections.abc import Callable, Collection, Iterator
from functools import lru_cache
from itertools import chain
from operator import attrgetter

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

LINE_END = re.compile(r"\n(?=[ \t]{0,64}[!-~])")
"""Each of those patterns ends a word here, whatever stands before."""

BLOCK_CHARS = 1 << 10
"""Text is taken in blocks of whole lines, so that one character beyond ASCII slows only its own."""
MAX_BLOCK_CHARS = 1 << 15
"""A longer one goes to the library, which lets other threads run meanwhile."""
MAX_WORD_CHARS = 100
MAX_WORDS = 1 << 15


def quick_encoder(
    tokenizer: Tokenizer, added: dict[int, AddedToken], alphabet: dict[int, int], encode: Callable[[str], list[int]]
) -> Callable[[str], list[int]] | None:
    """A function that always equals `encode`. `alphabet` maps bytes to the characters that the model spells them in."""
    number = ASCII_FORMS.get(_word_pattern(tokenizer, added.values()))
    if number is None:
        return None
    words_of = re.compile(_PATTERN.format(**_ASCII, number=number), re.ASCII).findall
    added_ids = {token.content: id for id, token in added.items()}
    split = re.compile(f"({spelling_pattern(added_ids).pattern})").split
    tokenize, letters = tokenizer.model.tokenize, [alphabet.get(byte, byte) for byte in range(128)]
    id_of = attrgetter("id")

    @lru_cache(MAX_WORDS)
    def word_ids(word: str) -> tuple[int, ...]:
        return tuple(map(id_of, tokenize(word.translate(letters))))

    def quick(text: str) -> list[int]:
        ids: list[int] = []
        for at, piece in enumerate(split(text)):
            if at % 2:
                ids.append(added_ids[piece])
                continue
            for block in _blocks(piece):
                is_plain = block.isascii() and len(block) <= MAX_BLOCK_CHARS
                if is_plain and max(map(len, words := words_of(block))) <= MAX_WORD_CHARS:
                    ids += chain.from_iterable(map(word_ids, words))
                else:
                    ids += encode(block)
        return ids

    return quick


def _blocks(text: str) -> Iterator[str]:
    start = 0
    while start < len(text):
        cut = LINE_END.search(text, start + BLOCK_CHARS)
        end = cut.end() if cut else len(text)
        yield text[start:end]
        start = end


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
