"""The encoder gives the ids of the model's own tokenizer, whichever library does the work."""

import json
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import fastokens
import pytest
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from tests.render.checkpoints import GRANITE, QWEN3_VL, SMOLVLM, tokenizer
from turnbridge.render.encoder import WORD_PATTERNS, Encoder
from turnbridge.render.vocab import BREAK, Vocab, byte_alphabet

ADDED = ["<|im_end|>", "<|im_start|>", "<think>", "<|im", "\n\n\n"]
SPACES = [char for char in map(chr, range(0x3001)) if char.isspace()] + list("\u180e\u200b\u200d\u2060\ufeff▁")
SUFFIXES = [f"'{case(end)}" for end in ("s", "t", "re", "ve", "m", "ll", "d") for case in (str, str.upper, str.title)]
ASCII = [*map(chr, range(128)), *SUFFIXES, *ADDED, *[" ", "  ", "\n", "\r\n", "the", " The", "HTTP", "12345"] * 6]
ASCII += ["=" * 120, " " * 70, "a" * 70, "<|im_end", "<0x41>"]
NASTY = [*ASCII, *SPACES, *SPACES, "'\u017f", "’s", "İ", "ß", "\u01c5", "\u02b0", "\u212a", "ﬁ", "½", "Ⅷ", "１２"]
NASTY += ["é", "e\u0301", "\u0323\u0307", "\u0307\u0323", "\u0338", "\u0344", "\u06e0\u07fd", "\u1100", "\u1161\u11a8"]
NASTY += ["你好", "。", "々", "〇", "\uf900", "か\u3099", "カー・", "한국어", "नमस्ते", "\u0958", "สวัสดี", "Привет"]
NASTY += ["🦙", "👩\u200d👩\u200d👧", "❤\ufe0f", "🇯🇵", "\ufffd", "\uffff", "\ue000", "\u0378", "\U0010ffff"]
NASTY += ["'\u1e9b", "\u017f", "\u0645\u064e\u0631", "\u0663\u0664\u0665\u0666"]
# Letters, marks and compositions of Unicode 13 to 17.
NASTY += ["\U00011935\U00011930", "\u0870", "\u0898", "\U00011f04", "\U0002ebf0", "\U000105d2\u0307", "\U00010940"]
CHARS = [chr(code) for code in range(sys.maxunicode + 1) if not 0xD800 <= code < 0xE000]


def with_added(backend):
    backend.add_tokens([AddedToken(token, normalized=False) for token in ADDED])
    return backend


@cache
def pair_model():
    """Any two bytes merge that can meet between characters, so a word that ends elsewhere mostly changes the ids."""
    alphabet = byte_alphabet()
    letters = [chr(alphabet.get(byte, byte)) for byte in range(256)]
    merges = list(product(letters[:0xC0], letters[:0x80] + letters[0xC2:0xF5]))
    random.Random(0).shuffle(merges)
    merges.sort(key=lambda pair: pair != ("'", "s"))
    return models.BPE({token: id for id, token in enumerate([*letters, *map("".join, merges)])}, merges)


def byte_level(patterns, nfc=False):
    backend = Tokenizer(pair_model())
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not splits)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes]) if splits else to_bytes
    backend.normalizer = normalizers.NFC() if nfc else None
    backend.decoder = decoders.ByteLevel()
    return with_added(backend)


def gemma_like():
    letters = ["▁", "\n", "é", "你", "好", *map(chr, range(0x21, 0x7F))]
    merges = [(first, second) for first in letters for second in letters] + [("▁▁", "▁▁"), ("th", "e")]
    random.Random(0).shuffle(merges)
    pieces = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), *letters, *map("".join, merges)]
    vocab = {piece: id for id, piece in enumerate(pieces)}
    backend = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    backend.normalizer = normalizers.Replace(" ", "▁")
    backend.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    backend.add_tokens([AddedToken(spaces, normalized=False) for spaces in ("▁▁", "▁▁▁▁")])
    return with_added(backend)


@cache
def loaded(name):
    if name in WORD_PATTERNS:
        backend = byte_level(WORD_PATTERNS[name], nfc=name.startswith("qwen"))
    else:
        backend = gemma_like() if name == "gemma" else tokenizer(name).backend_tokenizer
    return backend, Encoder(backend)


def assert_same_ids(backend, encoder, texts):
    for text in texts:
        if encoder.encode(text) != backend.encode_batch_fast([text], add_special_tokens=False)[0].ids:
            pytest.fail(f"The ids differ for {text[:300]!a}")


def nasty_texts(seed, count):
    rng = random.Random(seed)
    for _ in range(count):
        pieces = rng.choice([ASCII, NASTY, rng.sample(NASTY, 5), [*rng.sample(NASTY, 9), *rng.sample(CHARS, 3)]])
        yield "".join(rng.choices(pieces, k=rng.choice([1, 2, 3, 5, 8, 13, 60])))


@pytest.mark.parametrize("name", [*WORD_PATTERNS, "gemma", QWEN3_VL], ids=lambda name: Path(name).name)
def test_fastokens_gives_the_tokenizers_own_ids(name):
    backend, encoder = loaded(name)
    assert encoder.is_fast
    runs = [piece * 3000 for piece in (" ", "a", "7", "\n", " \n", "你", "\u0301")]
    long = ["".join(nasty_texts(1, 1500)).replace("\u017f", ""), Path(random.__file__).read_text()]
    assert_same_ids(backend, encoder, ["", *nasty_texts(0, 2000), *runs, *long])


@pytest.mark.extra
@pytest.mark.parametrize("name", WORD_PATTERNS)
def test_both_libraries_class_every_character_alike(name):
    """Planes 4 to 13 are empty, 15 and 16 are private, and 2 and 3 hold only ideographs."""
    chars = [char for char in CHARS if char < "\U00020000" or "\U000e0000" <= char < "\U000e0200"]
    words = [f"a{char}Aa {char}'s'{char}a" for char in chars] + [f"{char}'s" for char in CHARS[len(chars) :: 61]]
    assert_same_ids(*loaded(name), ("".join(words[at : at + 30]) for at in range(0, len(words), 30)))


def changed(stage, value):
    return lambda backend: setattr(backend, stage, value)


UNTESTED = {
    "another pattern": changed("pre_tokenizer", byte_level([r"\w+|\W"]).pre_tokenizer),
    "a space in front": changed("pre_tokenizer", pre_tokenizers.ByteLevel(add_prefix_space=True)),
    "metaspace": changed("pre_tokenizer", pre_tokenizers.Metaspace()),
    "no pre-tokenizer": changed("pre_tokenizer", None),
    "another normal form": changed("normalizer", normalizers.NFKC()),
    "another model": changed("model", models.WordLevel({"?": 0}, "?")),
    "a token that strips": lambda backend: backend.add_tokens([AddedToken("the", rstrip=True, normalized=False)]),
    "a whole word": lambda backend: backend.add_tokens([AddedToken("the", single_word=True, normalized=False)]),
    "a normalised token": lambda backend: backend.add_tokens([AddedToken("é", normalized=True)]),
}


@pytest.mark.parametrize("name", [*UNTESTED, SMOLVLM, GRANITE])
def test_any_other_tokenizer_encodes_by_itself(name, caplog):
    if name in UNTESTED:
        UNTESTED[name](backend := byte_level(WORD_PATTERNS["qwen2"], nfc=True))
    else:
        backend = tokenizer(name).backend_tokenizer
    encoder = Encoder(backend)
    assert not encoder.is_fast and "fastokens does not fit" not in caplog.text
    assert_same_ids(backend, encoder, nasty_texts(0, 100))


def replace_in_pattern(old, new):
    def damage(spec):
        pattern = spec["pre_tokenizer"]["pretokenizers"][0]["pattern"]
        pattern["Regex"] = pattern["Regex"].replace(old, new)

    return damage


FAULTS = {
    "no normalising": lambda spec: spec.update(normalizer=None),
    "a lost token": lambda spec: spec["added_tokens"].pop(),
    "case in suffixes": replace_in_pattern("(?i:", "(?:"),
    "Unicode 15": replace_in_pattern(r"\p{L}+", r"(?:(?![\x{105c0}-\x{105f3}])\p{L})+"),
    "a refusal": lambda spec: spec.update(normalizer={"type": "Unknown"}),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_probe_finds_a_library_that_differs(fault, monkeypatch, caplog):
    load, backend = fastokens.Tokenizer.from_json_str, loaded("qwen2")[0]

    def load_wrongly(text):
        FAULTS[fault](spec := json.loads(text))
        return load(json.dumps(spec))

    monkeypatch.setattr(fastokens, "Tokenizer", SimpleNamespace(from_json_str=load_wrongly))
    encoder = Encoder(backend)
    assert not encoder.is_fast and "fastokens does not fit" in caplog.text
    assert_same_ids(backend, encoder, nasty_texts(0, 100))


def test_many_threads_get_the_same_ids_from_few_caches():
    with ThreadPoolExecutor(8) as threads:
        pair = loaded("qwen2")
        list(threads.map(lambda seed: assert_same_ids(*pair, nasty_texts(seed, 100)), range(8)))
    assert 1 <= sum(thread.name.startswith("encode") for thread in threading.enumerate()) <= 4


def test_gemmas_added_runs_of_spaces_decode_as_spaces():
    backend = loaded("gemma")[0]
    vocab, text = Vocab(backend), "if x:\n" + " " * 8 + "return <think>"
    ids = vocab.encode(text)
    assert backend.token_to_id("▁▁▁▁") in ids
    assert vocab.decode(ids) == backend.decode(ids) == text


@pytest.mark.parametrize("name", ["qwen2", "llama3", "gemma"])
def test_a_span_between_two_added_tokens_gets_the_tokens_between_them(name):
    backend = loaded(name)[0]
    vocab, texts = Vocab(backend), [f"x{text}." for text in nasty_texts(2, 600)]
    for before, inside in zip(texts[::2], texts[1::2], strict=True):
        head = f"{before}<think>"
        ids, [(start, end)] = vocab.encode_spans(f"{head}{inside}<think>", [(len(head), len(head + inside))])
        assert (start, end) == (len(vocab.encode(head)), len(ids) - 1), ascii(head + inside)


@pytest.mark.parametrize("name", ["qwen2", "llama3", "gemma"])
def test_a_few_broken_spellings_give_the_ids_and_spans_that_many_do(name, monkeypatch):
    vocab, rng, texts = Vocab(loaded(name)[0]), random.Random(0), nasty_texts(3, 10**6)
    for _ in range(300):
        pieces = ["x" + next(texts) + rng.choice(["<think>", f"<{BREAK}think>", f"<{BREAK}", ""]) for _ in range(5)]
        text, spans = "".join(pieces), [(len(pieces[0]), len("".join(pieces[:4])))]
        with monkeypatch.context() as patch:
            patch.setattr("turnbridge.render.vocab.FEW_BREAKS", 0)
            expected = vocab.encode_spans(text, spans)
        assert vocab.encode_spans(text, spans) == expected, ascii(text)
