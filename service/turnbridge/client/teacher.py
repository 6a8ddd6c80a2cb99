"""Scores a sample's exact tokens and media on a teacher's vLLM, for distillation."""

from typing import Self

import numpy as np
from msgspec import Struct

from turnbridge.client.samples import Sample
from turnbridge.client.sync_client import Runner
from turnbridge.client.transport import Request, Transport, UnexpectedReply, decode, to_json
from turnbridge.errors import InvalidRequest, PrefixMismatch
from turnbridge.wire.arrays import Floats
from turnbridge.wire.tokens import TopLogprobs


class TeacherScores(Struct, frozen=True):
    """Raw logprobs, at temperature 1."""

    logprobs: Floats
    """As long as the sample's `token_ids`. The first is 0.0, since nothing predicts it."""
    top_logprobs: TopLogprobs | None
    """With `top_k`: one row for each sampled token, best first, like the sample's own."""


class _Score(Struct, gc=False):
    logprob: float
    rank: int | None = None


class _Reply(Struct):
    prompt_token_ids: list[int] | None = None
    prompt_logprobs: list[dict[int, _Score] | None] | None = None


class AsyncTeacher:
    """`url` is a vLLM server started with `--enable-scale-out`. `model` names one of its LoRAs, if any."""

    def __init__(
        self, url: str, api_key: str | None = None, *, model: str | None = None, retry_for: float = 300
    ) -> None:
        self._transport = Transport(url.rstrip("/").removesuffix("/v1"), api_key, retry_for)
        self._model = model

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._transport.close()

    async def score(self, sample: Sample, top_k: int = 0) -> TeacherScores:
        """Raises `PrefixMismatch` if the teacher expands the sample's media into other tokens than the student did."""
        if top_k < 0:
            raise InvalidRequest("top_k cannot be negative.", "top_k")
        logical = sample.token_ids if sample.renderer_token_ids is None else sample.renderer_token_ids
        body = {
            "token_ids": logical,
            "content_parts": [{"type": f"{item.modality}_url", "url": item.url} for item in sample.media] or None,
            # The sampled token is thrown away. An engine that returns sampling masks needs the `top_k`.
            "sampling_params": {"max_tokens": 1, "top_k": 1, "prompt_logprobs": top_k, "detokenize": False},
            "return_token_ids": True,
            "model": self._model,
        }
        reply = decode(
            await self._transport.fetch(Request("POST", ("inference", "v1", "generate"), to_json(body))), _Reply
        )
        ids, entries = sample.token_ids.tolist(), reply.prompt_logprobs or []
        if reply.prompt_token_ids is not None and reply.prompt_token_ids != ids:
            pairs = enumerate(zip(reply.prompt_token_ids, ids, strict=False))
            at = next(
                (at for at, (theirs, ours) in pairs if theirs != ours), min(len(ids), len(reply.prompt_token_ids))
            )
            raise PrefixMismatch(
                f"The teacher's prompt has {len(reply.prompt_token_ids)} tokens and the sample {len(ids)}, and they "
                f"differ from position {at}. Give the teacher the student's media settings."
            )
        try:
            if reply.prompt_token_ids is None:
                raise ValueError
            logprobs = [(entry or {})[id].logprob for entry, id in zip(entries[1:], ids[1:], strict=True)]
            top = _best([entries[at] or {} for at in np.flatnonzero(sample.sampled)], top_k) if top_k else None
        except (KeyError, ValueError):
            raise UnexpectedReply("The teacher did not return its prompt with a logprob for each token.") from None
        return TeacherScores(np.array([0.0, *logprobs]), top)


def _best(rows: list[dict[int, _Score]], count: int) -> TopLogprobs:
    """vLLM lists the prompt's own token too, wherever it ranks."""
    best = [sorted(row.items(), key=lambda item: (-item[1].logprob, item[1].rank or 0))[:count] for row in rows]
    ids = np.array([[id for id, _ in row] for row in best], np.int32).reshape(len(rows), count)
    return TopLogprobs(ids, np.array([[score.logprob for _, score in row] for row in best], np.float32))


class Teacher:
    """`AsyncTeacher` with blocking calls."""

    def __init__(
        self, url: str, api_key: str | None = None, *, model: str | None = None, retry_for: float = 300
    ) -> None:
        self._inner = AsyncTeacher(url, api_key, model=model, retry_for=retry_for)
        self._runner = Runner()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._runner.close()

    def score(self, sample: Sample, top_k: int = 0) -> TeacherScores:
        return self._runner.run(self._inner.score(sample, top_k))
