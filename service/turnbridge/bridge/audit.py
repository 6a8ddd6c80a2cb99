"""Send stored branches through the engine again, each in one pass that no cache can answer."""

import asyncio
import secrets

import msgspec
import numpy as np
from msgspec import Struct

from turnbridge.bridge.live import LiveRollout
from turnbridge.bridge.patience import Patience
from turnbridge.bridge.service import Bridge
from turnbridge.engine.http import GENERATE, Unreachable
from turnbridge.engine.refusals import blame
from turnbridge.engine.wire import Refusal, content_part, read_chunk, request_body
from turnbridge.errors import EngineError
from turnbridge.rollout.audit import Replay, compare
from turnbridge.rollout.exchange import EngineFacts, Query
from turnbridge.rollout.flatten import flatten
from turnbridge.rollout.records import TurnRecord
from turnbridge.rollout.tree import Node
from turnbridge.wire.audit import Audit, SampleAudit
from turnbridge.wire.tokens import Tokens

# The one token that must be sampled is thrown away. An engine with sampling masks needs its top_k.
_PARAMS = {"max_tokens": 1, "temperature": 1.0, "top_k": 1, "logprobs": 0, "prompt_logprobs": 0, "detokenize": False}


class _Score(Struct, gc=False):
    logprob: float


class _Scores(Struct):
    prompt_logprobs: list[dict[int, _Score] | None] | None = None


async def audit(bridge: Bridge, rollout: LiveRollout, leaf_ids: list[str]) -> Audit:
    tree = rollout.tree
    leaves = [tree.get(turn_id, "leaf") for turn_id in dict.fromkeys(leaf_ids)] or tree.leaves()
    return Audit(rollout.id, [await _audit_branch(bridge, rollout, tree.path(leaf.id)) for leaf in leaves])


async def _audit_branch(bridge: Bridge, rollout: LiveRollout, path: list[Node]) -> SampleAudit:
    def read() -> tuple[list[TurnRecord], Tokens]:
        turns = bridge.store.turns(rollout.row, path)
        return [turn.record for turn in turns], Tokens(**flatten(turns, lambda _: True))

    records, stored = await asyncio.to_thread(read)
    patience, adapter = Patience(bridge.engine, bridge.settings, bridge.metrics), rollout.options.adapter
    while True:
        facts = await patience.facts()
        try:
            replay = await _replay(bridge, stored, facts, adapter)
        except (Unreachable, Refusal) as error:
            if not await patience.outlasts(error, facts):
                assert isinstance(error, Refusal)
                raise blame(error, (), adapter) from error
        else:
            return await asyncio.to_thread(compare, records, stored, replay)


async def _replay(bridge: Bridge, stored: Tokens, facts: EngineFacts, adapter: str | None) -> Replay:
    # The engine needs room for one token. A branch's last token is a sampled one, so it is never a placeholder.
    is_full = len(stored.token_ids) >= facts.context_length

    def write() -> bytes:
        salt, read_media = secrets.token_hex(8), bridge.store.files.read_media
        parts = [content_part(item.modality, f"{salt}-{item.hash}", read_media(item.hash).url) for item in stored.media]
        ids = stored.token_ids if stored.renderer_token_ids is None else stored.renderer_token_ids
        query = Query(b"", ids[: len(ids) - is_full].tolist(), b"", (), (), _PARAMS)
        return request_body(query, parts, {"model": adapter or facts.model, "cache_salt": salt})

    body = await bridge.engine.http.fetch(GENERATE, await asyncio.to_thread(write))
    return await asyncio.to_thread(_read_replay, body, len(stored.token_ids) - is_full)


def _read_replay(body: bytes, num_sent: int) -> Replay:
    chunk = read_chunk(body, b"")
    if chunk.finish_reason == "abort":
        raise Refusal(503, "the request was aborted")
    if chunk.echo is None:
        raise EngineError("The engine did not send its prompt's token ids.")
    try:
        entries = msgspec.json.decode(body, type=_Scores).prompt_logprobs or []
    except msgspec.ValidationError as error:
        raise EngineError(f"The engine's prompt logprobs cannot be read: {error}") from error
    ids = chunk.echo.token_ids
    logprobs = np.full(len(ids), np.nan)
    if len(entries) == len(ids):
        pairs = zip(entries, ids, strict=True)
        logprobs[:] = [entry[token].logprob if entry and token in entry else np.nan for entry, token in pairs]
    version = chunk.weight_versions[-1].version if chunk.weight_versions else None
    return Replay(num_sent, np.array(ids, np.int32), logprobs, chunk.rows, version)
