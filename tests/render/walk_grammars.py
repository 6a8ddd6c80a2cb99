"""Runs in the engine's environment: reads grammars as JSON, and prints random token sequences that xgrammar allows."""

import json
import random
import sys

import xgrammar
from transformers import AutoTokenizer

MAX_TOKENS = 400


def walk(compiled, case, size, words, rng):
    matcher = xgrammar.GrammarMatcher(compiled, override_stop_tokens=case["stop_ids"])
    mask = xgrammar.allocate_token_bitmask(1, size)
    ids = []
    while not matcher.is_terminated() and len(ids) < MAX_TOKENS:
        matcher.fill_next_token_bitmask(mask)
        bits = mask[0].tolist()
        allowed = [id for id in range(size) if bits[id // 32] >> id % 32 & 1]
        run = [rng.choice(allowed)]
        if len(allowed) > size / 2:  # free text: write a word, or end it as a model would
            closers = [each for each in case["closers"] if _accepts(matcher, each)]
            run = rng.choice(closers) if closers and rng.random() < 0.4 else [rng.choice(sorted(words & {*allowed}))]
        for id in run:
            assert matcher.accept_token(id)
            ids.append(id)
    return ids if matcher.is_terminated() else None


def _accepts(matcher, run):
    taken = next((at for at, id in enumerate(run) if not matcher.accept_token(id)), len(run))
    matcher.rollback(taken)
    return taken == len(run)


def walks(case):
    tokenizer = AutoTokenizer.from_pretrained(case["model"])
    info = xgrammar.TokenizerInfo.from_huggingface(tokenizer, stop_token_ids=case["stop_ids"])
    compiled = xgrammar.GrammarCompiler(info).compile_structural_tag(case["tag"])
    size, rng = len(tokenizer), random.Random(0)
    words = {id for id in range(size) if tokenizer.decode([id]).isalpha()}
    return [walk(compiled, case, size, words, rng) for _ in range(case["count"])]


if __name__ == "__main__":
    json.dump([walks(case) for case in json.load(sys.stdin)], sys.stdout)
