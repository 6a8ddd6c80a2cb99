"""A rollout as people read it: its outline, and one turn with its token texts."""

import asyncio
from typing import Annotated

import numpy as np
from msgspec import Struct, structs

from turnbridge.chat import Message, Modality, Role
from turnbridge.inspector.difference import Difference, ForkSite, read_difference
from turnbridge.render import Renderer
from turnbridge.rollout.credit import abandoned_turns, select
from turnbridge.rollout.flatten import turn_summary, wire_turn
from turnbridge.rollout.records import TurnRecord
from turnbridge.store import Rollout
from turnbridge.wire import doc
from turnbridge.wire.arrays import Bools, Bytes, Floats, Ints
from turnbridge.wire.rollouts import RolloutOptions, RolloutSummary, TurnSummary
from turnbridge.wire.tokens import FinishReason, ForkReason, LogprobsMode, TopLogprobs

_PREVIEW_CHARS = 80
_BATCH = 64  # records in memory at a time
_MAX_TOP = 8


class TurnLine(Struct, frozen=True):
    """A turn in a few hundred bytes, whatever its size."""

    id: str
    parent: str | None
    role: Annotated[Role, doc("That of its last message.")]
    prompt: Annotated[str, doc("The start of its last message's text.")]
    reply: Annotated[str, doc("The start of the reply's tool names and text.")]
    end: Annotated[int, doc("The length of its branch, in expanded tokens.")]
    modalities: list[Modality]
    finish_reason: FinishReason
    fork: ForkReason | None
    num_call_errors: int
    delivered: bool
    abandoned: Annotated[bool, doc("Whether the harness threw its reply away.")]
    label: str | None
    reward: float | None
    least_logprob: Annotated[float, doc("That of its least likely sampled token.")]
    least_likely: Annotated[int, doc("That token's position.")]


class Outline(Struct, frozen=True):
    rollout: RolloutSummary
    options: RolloutOptions
    versions: Annotated[list[str], doc("The weight versions that sampled it, in order of first use.")]
    turns: Annotated[list[TurnLine], doc("Oldest first, so a parent stands before its children.")]


class TurnView(Struct, frozen=True):
    """One turn for people to read. The arrays are those of a `Turn`, but `mask` is false if no export has it."""

    turn: TurnSummary
    difference: Difference | None
    seed: Annotated[str | None, doc("As text, since JavaScript rounds large integers.")]
    logprobs_mode: LogprobsMode
    pieces: Annotated[list[str], doc("The text of each token. A split character goes to its last token.")]
    token_ids: Ints
    mask: Bools
    is_content: Bools
    logprobs: Floats
    mm_token_type_ids: Bytes | None
    top_logprobs: Annotated[TopLogprobs | None, doc(f"The best {_MAX_TOP} at most.")]
    top_pieces: Annotated[dict[str, str], doc("The text of each id in `top_logprobs`.")]


async def outline(rollout: Rollout) -> Outline:
    damaged = await rollout.damaged_turns()
    summary, nodes = rollout.summary(), [node for node in rollout.tree.nodes.values() if node.id not in damaged]
    rewards, abandoned = rollout.turn_rewards(), abandoned_turns(rollout.tree)

    def read() -> Outline:
        lines, versions = [], dict[str, None]()
        for at in range(0, len(nodes), _BATCH):
            for record in rollout.read_records(nodes[at : at + _BATCH]):
                delivered, reward = rollout.tree.nodes[record.id].delivered, rewards.get(record.id)
                lines.append(_line(record, reward, delivered=delivered, abandoned=record.id in abandoned))
                versions |= {span.version: None for span in record.tokens.weight_versions}
        return Outline(summary, rollout.options, list(versions), lines)

    return await asyncio.to_thread(read)


def _line(record: TurnRecord, reward: float | None, *, delivered: bool, abandoned: bool) -> TurnLine:
    last, reply = (record.messages or [Message("assistant")])[-1], record.reply
    calls = [f"{call.name}()" for call in reply.calls]
    logprobs = np.frombuffer(record.tokens.logprobs, "<f8")
    return TurnLine(
        id=record.id,
        parent=record.parent,
        role=last.role,
        prompt=last.text.lstrip()[:_PREVIEW_CHARS],
        reply=" ".join([*calls, reply.text or reply.reasoning or ""]).strip()[:_PREVIEW_CHARS],
        end=record.tokens.end,
        modalities=sorted({item.modality for item in record.tokens.media}),
        finish_reason=record.finish_reason,
        fork=record.fork.reason if record.fork else None,
        num_call_errors=len(record.call_errors),
        delivered=delivered,
        abandoned=abandoned,
        label=record.label,
        reward=reward,
        least_logprob=float(logprobs.min()),
        least_likely=record.tokens.first_sampled + int(logprobs.argmin()),
    )


async def turn_view(rollout: Rollout, turn_id: str, renderer: Renderer) -> TurnView:
    node, damaged = rollout.tree.get(turn_id), await rollout.damaged_turns()
    site = ForkSite.of(rollout.tree, node, damaged) if node.fork else None
    reward = rollout.turn_rewards().get(turn_id)
    # An undelivered turn still trains if a delivered one goes on from it.
    is_exported = node.delivered or any(turn_id in each.trained for each in select(rollout.tree, damaged=damaged))

    def pieces(ids: list[int]) -> list[str]:
        is_readable = rollout.model.tokenizer == renderer.fingerprint["tokenizer"]
        return renderer.pieces(ids) if is_readable else [f"[{id}]" for id in ids]

    def read() -> TurnView:
        (record,) = rollout.read_records([node])
        turn = wire_turn(record, rollout.options)
        top = turn.top_logprobs and TopLogprobs(*(rows[:, :_MAX_TOP] for rows in structs.astuple(turn.top_logprobs)))
        return TurnView(
            turn=turn_summary(record, reward, delivered=node.delivered),
            difference=read_difference(rollout, record, site, renderer.split_reasoning) if site else None,
            seed=None if record.sampling.seed is None else str(record.sampling.seed),
            logprobs_mode=record.logprobs_mode,
            pieces=pieces(turn.token_ids.tolist()),
            token_ids=turn.token_ids,
            mask=turn.mask & is_exported,
            is_content=turn.is_content,
            logprobs=turn.logprobs,
            mm_token_type_ids=turn.mm_token_type_ids,
            top_logprobs=top,
            top_pieces={str(id): pieces([id])[0] for id in np.unique(top.ids).tolist() if id >= 0} if top else {},
        )

    return await asyncio.to_thread(read)
