"""The JSON of a reply, whole or in chunks, with vLLM's keys in vLLM's order."""

import io
import itertools
import secrets
import time

import msgspec
import numpy as np
import pybase64

from tests.support.fake_engine import values


def event(payload):
    return b"data: %b\n\n" % msgspec.json.encode(payload)


class ReplyWriter:
    """Describes `exchange` as far as it has got."""

    def __init__(self, exchange, params, options, model):
        self._exchange, self._params, self._options, self._model = exchange, params, options, model
        self._request_id = f"generate-tokens-{exchange.request.get('request_id') or secrets.token_hex(8)}"
        self._num_streamed = None

    def whole(self):
        return {
            "request_id": self._request_id,
            "model": self._exchange.request.get("model") or self._model,
            "created": int(time.time()),
            "usage": self._usage(),
            "prompt_logprobs": self._prompt_logprobs(),
            "prompt_token_ids": None,
            "mm_placeholders": None,
            **self._prompt_fields(),
            "output_mode": "tokens",
            "choices": [self._choice(0)],
            **self._speech(),
        }

    def is_chunk_due(self):
        """The first token goes out at once, and later ones wait until there are `stream_interval` of them."""
        sent = self._num_streamed
        return sent is None or len(self._exchange.completion) - sent >= (self._params.stream_interval or 1)

    def next_chunk(self):
        prompt_fields = self._prompt_fields() if self._num_streamed is None else {}
        choice = self._choice(self._num_streamed or 0)
        self._num_streamed = len(self._exchange.completion)
        head = {"request_id": self._request_id, "usage": None}
        return {**head, **prompt_fields, "output_mode": "tokens", "choices": [choice], **self._speech()}

    def usage_chunk(self):
        return {"request_id": self._request_id, "usage": self._usage(), "output_mode": "tokens", "choices": []}

    def _speech(self):
        return {"speech": self._exchange.speech} if self._exchange.speech else {}

    def _usage(self):
        prompt, completion = len(self._exchange.prompt), len(self._exchange.completion)
        return {"prompt_tokens": prompt, "total_tokens": prompt + completion, "completion_tokens": completion}

    def _prompt_fields(self):
        if not self._exchange.request.get("return_token_ids") or self._options.shape == "0.29":
            return {}
        ranges = {}
        for item in sorted(self._exchange.media, key=lambda item: item.modality):  # not in prompt order
            place = {"offset": item.offset, "length": item.length}
            if self._options.shape != "0.32":
                place["is_embed"] = item.is_embed or ([True] * item.length if self._options.shape == "rust" else None)
            ranges.setdefault(item.modality, []).append(place)
        return {"prompt_token_ids": self._exchange.prompt} | ({"mm_placeholders": ranges} if ranges else {})

    def _prompt_logprobs(self):
        if self._params.prompt_logprobs is None:
            return None
        token_ids = self._exchange.prompt[1:]
        rows = self._ranked(1, token_ids, values.logprobs(1, token_ids), self._params.prompt_logprobs)
        return [
            None,
            *({str(token): {"logprob": logprob, "rank": rank} for token, logprob, rank in row} for row in rows),
        ]

    def _ranked(self, start, token_ids, logprobs, count):
        """For each position, (id, logprob, rank) of its own token and then of the best others."""
        if not count:
            return [[(token, logprob, 1)] for token, logprob in zip(token_ids, logprobs, strict=True)]
        rows = [enumerate(values.top_logprobs(*place, count), 1) for place in enumerate(token_ids, start)]
        return [
            sorted([(*pair, rank) for rank, pair in row], key=lambda entry: entry[0] != own)
            for own, row in zip(token_ids, rows, strict=True)
        ]

    def _choice(self, skip):
        exchange = self._exchange
        start, token_ids = len(exchange.prompt) + skip, exchange.completion[skip:]
        finished = exchange.finish_reason is not None
        masks = None
        if self._options.sampling_masks and token_ids:
            masks = [values.sampling_mask(*place) for place in enumerate(token_ids, start)]
        return {
            "index": 0,
            "finish_reason": exchange.finish_reason,
            "stop_reason": exchange.stop_reason,
            "token_ids": token_ids,
            "routed_experts": self._routing() if finished else None,
            "sampling_mask": masks,
            "weight_versions": self._versions() if finished else None,
            "logprobs": None if self._params.logprobs is None else {"content": self._logprobs(start, token_ids)},
        }

    def _logprobs(self, start, token_ids):
        params = self._params
        certain = params.forced_ids or (params.top_k == 1 and params.temperature > 0)
        processed = self._options.logprobs_mode == "processed_logprobs"
        logprobs = [0.0] * len(token_ids) if certain and processed else values.logprobs(start, token_ids)
        rows = self._ranked(start, token_ids, logprobs, params.logprobs)
        if self._options.shape.endswith("prime-rl"):
            rows = [
                [{"token": f"token_id:{token}", "logprob": logprob, "bytes": None} for token, logprob, _ in row]
                for row in rows
            ]
        else:
            rows = [
                [{"token_id": token, "logprob": logprob, "rank": rank} for token, logprob, rank in row] for row in rows
            ]
        return [{**row[0], "top_logprobs": row} for row in rows]

    def _routing(self):
        exchange, start = self._exchange, self._params.routed_experts_prompt_start
        if self._options.routing is None or not exchange.completion:
            return None
        rows = self._options.routing.rows(start, exchange.prompt[start:] + exchange.completion[:-1])
        if self._options.shape.endswith("prime-rl"):
            data = pybase64.b64encode_as_string(rows.tobytes())
            return {"data": data, "shape": list(rows.shape), "start": start, "dtype": rows.dtype.name}
        file = io.BytesIO()
        np.save(file, rows)
        return pybase64.b64encode_as_string(file.getbuffer())

    def _versions(self):
        spans, start = [], 0
        for version, run in itertools.groupby(self._exchange.versions):
            spans.append({"version": version, "start": start, "end": (start := start + len(list(run)))})
        return spans
