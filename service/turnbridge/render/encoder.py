"""Text to token ids with fastokens, which is many times as fast as `tokenizers`, wherever the two agree.

Nothing later would notice a wrong id. So fastokens gets only the kinds of tokenizer that the tests compare, and only
after it has matched the model's own tokenizer on a probe text.
"""

import logging
import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, cycle
from typing import Any

import fastokens
import msgspec
from tokenizers import Tokenizer
from tokenizers.pre_tokenizers import ByteLevel

log = logging.getLogger(__name__)

_THREADS = ThreadPoolExecutor(4, "encode")
"""fastokens keeps a cache of words for each thread that calls it, so only these and the main thread do."""

_LONG_S = "'\u017f"
"""The one known difference: `tokenizers` folds this old letter's case and reads `'s`, and fastokens does not."""

_SUFFIX = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}", r"\p{Ll}\p{Lm}\p{Lo}\p{M}"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"


def _cased_words(suffix: str = "", only: str = "") -> str:
    upper, lower = f"[{_UPPER}{only}]", f"[{_LOWER}{only}]"
    return f"{_LEAD}{upper}*{lower}+{suffix}|{_LEAD}{upper}+{lower}*{suffix}"


def _any_of(*options: str) -> str:
    return "|".join([*options, _SPACES])


WORD_PATTERNS = {
    "gpt2": (),  # built into the ByteLevel step
    "qwen2": (_any_of(_SUFFIX, _LEAD + r"\p{L}+", r"\p{N}", _SIGNS + r"[\r\n]*"),),
    "qwen3.5": (_any_of(_SUFFIX, _LEAD + r"[\p{L}\p{M}]+", r"\p{N}", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"),),
    "llama3": (_any_of(_SUFFIX, _LEAD + r"\p{L}+", r"\p{N}{1,3}", _SIGNS + r"[\r\n]*"),),
    "llama4": (_any_of(_cased_words(_SUFFIX + "?"), r"\p{N}{1,3}", _SIGNS + r"[\r\n/]*"),),
    "mistral": (_any_of(_cased_words(), r"\p{N}", _SIGNS + r"[\r\n/]*"),),
    "kimi": (_any_of(r"[\p{Han}]+", _cased_words(_SUFFIX + "?", r"&&[^\p{Han}]"), r"\p{N}{1,3}", _SIGNS + r"[\r\n]*"),),
    "deepseek": (
        r"\p{N}{1,3}",
        "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
        r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|"""
        "[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
    ),
}
"""How tokenizers cut text into words, by one family that does so. fastokens has a scanner for each of these.

Any other pattern would go to a regex engine that is not the one in `tokenizers`.
"""

_PIECES = [
    *("word", " Word", "CAPS", "toCase", "'s", "'S", "'LL", "1", "12345", "\u0663\u00bd", ".", "/", "==="),
    *(" ", "   ", "\t", "\n", "\r\n", "\x1c", "\x85", "\xa0", "\u180e", "\u2028", "\u3000", "\u200d", "\ufeff", "▁"),
    *("é", "e\u0301", "\u0323\u0307", "\u212b", "\u1100\u1161", "\u01c5", "你好", "かな", "नमस्ते", "👍🏽"),
]
_CODE_POINTS = [range(0x100), range(0x100, 0xD800, 64), range(0xE000, 0x20000, 32), range(0x20000, 0x40000, 512)]
"""Close enough to meet a new script of each Unicode version, in case the two libraries know different ones."""


def _probe_texts(added: Iterable[str]) -> list[str]:
    """Every pair of awkward pieces, a sample of Unicode, and every added token. Plain ASCII takes a path of its own."""
    pairs = [first + second for first in _PIECES for second in _PIECES]
    return [
        "".join(pairs),
        "".join(filter(str.isascii, pairs)),
        "".join(f"{chr(code)}'s" for code in chain(*_CODE_POINTS, range(0x40000, 0x110000, 0x40000))),
        "".join(token + piece for token, piece in zip(added, cycle(["", *_PIECES]))),
    ]


class Encoder:
    """Added tokens are recognised, and no BOS is added. Threads can share it."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._fast = self._load_fast() if _is_tested_kind(tokenizer) else None

    @property
    def is_fast(self) -> bool:
        """If so, the tokenizer also neither strips nor adds any text."""
        return self._fast is not None

    def encode(self, text: str) -> list[int]:
        if self._fast is None or _LONG_S in text:
            return self._own_ids(text)
        return _fast_ids(self._fast, text)

    def _own_ids(self, text: str) -> list[int]:
        ids: list[int] = self._tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids
        return ids

    def _load_fast(self) -> fastokens.Tokenizer | None:
        texts = _probe_texts(token.content for token in self._tokenizer.get_added_tokens_decoder().values())
        try:
            fast = fastokens.Tokenizer.from_json_str(self._tokenizer.to_str())
            if all(_fast_ids(fast, text) == self._own_ids(text) for text in texts):
                return fast
            reason = "its ids differ on a probe text"
        except ValueError as error:
            reason = str(error)
        log.warning("Tokenising with the slower `tokenizers`, as fastokens does not fit this model: %s", reason)
        return None


def _fast_ids(fast: fastokens.Tokenizer, text: str) -> list[int]:
    if threading.current_thread() is threading.main_thread():
        return fast.encode(text).ids
    return _THREADS.submit(fast.encode, text).result().ids


def _is_tested_kind(tokenizer: Tokenizer) -> bool:
    added = tokenizer.get_added_tokens_decoder().values()
    if getattr(tokenizer.model, "dropout", True) or any(t.lstrip or t.rstrip or t.single_word for t in added):
        return False
    normalizers, steps = _steps(tokenizer.normalizer, "normalizers"), _steps(tokenizer.pre_tokenizer, "pretokenizers")
    if normalizers and any(token.normalized for token in added):
        return False
    match normalizers, steps:
        case [] | [{"type": "NFC"}], [*splits, {"type": "ByteLevel", "add_prefix_space": False, "use_regex": gpt2}]:
            if None in map(tokenizer.model.token_to_id, ByteLevel.alphabet()):
                return False  # `tokenizers` drops a byte that has no token, and fastokens refuses it
            return gpt2 != bool(splits) and tuple(map(_word_pattern, splits)) in WORD_PATTERNS.values()
        case [{"type": "Replace", "pattern": {"String": " "}, "content": "▁"}], [] | [{"pattern": {"String": " "}}]:
            return True  # Gemma, which leaves no space to split at
    return False


def _steps(stage: Any, key: str) -> list[Any]:
    """A normalizer or a pre-tokenizer, as a list of steps in the form of tokenizer.json."""
    if stage is None:
        return []
    spec = msgspec.json.decode(stage.__getstate__())
    return list(spec.get(key, [spec]))


def _word_pattern(step: dict[str, Any]) -> str | None:
    keeps_matches = (step.get("behavior"), step.get("invert")) in (("Isolated", False), ("Removed", True))
    return step["pattern"].get("Regex") if keeps_matches else None
