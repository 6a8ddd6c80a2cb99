"""A stand-in for the tokenizer that Kimi's checkpoints bring.

Like theirs, it is a Python class around the tiktoken encoding `model`, it keeps Chinese characters apart from other
letters, it has 256 places for added tokens, and it changes the tools before the chat template gets them.
"""

import base64
import json
from pathlib import Path
from typing import ClassVar

import tiktoken
from transformers import PreTrainedTokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

PATTERN = r"[\p{Han}]+|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}&&[^\p{Han}]]+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s+(?!\S)|\s+"
LETTERS = bytes_to_unicode()
BYTES = {letter: byte for byte, letter in LETTERS.items()}


class TikTokenTokenizer(PreTrainedTokenizer):
    vocab_files_names: ClassVar = {"vocab_file": "tiktoken.model"}

    def __init__(self, vocab_file, added_tokens_decoder, **options):
        lines = map(str.split, Path(vocab_file).read_text().splitlines())
        ranks = {base64.b64decode(token): int(rank) for token, rank in lines}
        added = {
            str(added_tokens_decoder.get(id, f"<|reserved_token_{id}|>")): id
            for id in range(len(ranks), len(ranks) + 256)
        }
        self.model = tiktoken.Encoding("kimi", pat_str=PATTERN, mergeable_ranks=ranks, special_tokens=added)
        self._spellings = [*("".join(map(LETTERS.get, token)) for token in ranks), *added]
        self._ids = {spelling: id for id, spelling in enumerate(self._spellings)}
        super().__init__(added_tokens_decoder=added_tokens_decoder, **options)

    @property
    def vocab_size(self):
        return len(self._ids)

    def get_vocab(self):
        return dict(self._ids)

    def _tokenize(self, text):
        return [self._spellings[id] for id in self.model.encode(text, allowed_special="all")]

    def _convert_token_to_id(self, token):
        return self._ids[token]

    def _convert_id_to_token(self, index):
        return self._spellings[index]

    def convert_tokens_to_string(self, tokens):
        return bytes(map(BYTES.get, "".join(tokens))).decode(errors="replace")

    def apply_chat_template(self, conversation, tools=None, **options):
        return super().apply_chat_template(conversation, json.loads(json.dumps(tools, sort_keys=True)), **options)
