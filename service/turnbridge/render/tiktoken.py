"""A tiktoken encoding as a tokenizer of the `tokenizers` library, which gives the offsets that rendering needs."""

from collections.abc import Collection
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers

from turnbridge.render.vocab import byte_alphabet


def from_tiktoken(encoding: Any, plain_tokens: Collection[str]) -> Tokenizer:
    """Its added tokens are all special, but for `plain_tokens`."""
    # tiktoken's own guide to extending an encoding reads these three attributes.
    pattern, ranks, added = encoding._pat_str, encoding._mergeable_ranks, encoding._special_tokens
    alphabet = byte_alphabet()
    vocab = {token.decode("latin-1").translate(alphabet): rank for token, rank in ranks.items()}
    # tiktoken joins any two neighbours that spell a token, and the token of the lowest rank first.
    halves = ((token[:at], token[at:]) for token in sorted(vocab, key=vocab.__getitem__) for at in range(1, len(token)))
    merges = [(left, right) for left, right in halves if left in vocab and right in vocab]
    tokenizer = Tokenizer(models.BPE(vocab | added, merges, ignore_merges=True))
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_tokens([AddedToken(token, special=token not in plain_tokens, normalized=False) for token in added])
    return tokenizer
