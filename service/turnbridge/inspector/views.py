"""A rollout as people read it: its outline, and one turn with its token texts."""

import asyncio
from collections.abc import Sequence
from typing import Annotated

import msgspec
from msgspec import Struct, structs

from turnbridge.chat import Message, Modality, Role, Setup
from turnbridge.render import Renderer
from turnbridge.rollout.flatten import chat_message, turn_summary, wire_turn
from turnbridge.rollout.records import TurnRecord
from turnbridge.store import Rollout
from turnbridge.wire import doc
from turnbridge.wire.arrays import Bools, Bytes, Floats, Ints
from turnbridge.wire.messages import ChatMessage
from turnbridge.wire.rollouts import RolloutOptions, RolloutSummary, TurnSummary
from turnbridge.wire.tokens import FinishReason, ForkReason, LogprobsMode

_PREVIEW_CHARS = 80
_BATCH = 64  # records in memory at a time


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


class Outline(Struct, frozen=True):
    rollout: RolloutSummary
    options: RolloutOptions
    versions: Annotated[list[str], doc("The weight versions that sampled it, in order of first use.")]
    turns: Annotated[list[TurnLine], doc("Oldest first, so a parent stands before its children.")]


class Difference(Struct, frozen=True):
    """The message at which a turn forked. Changed tools or template arguments are JSON text.

    A side is null where it has no such message.
    """

    stored: ChatMessage | str | None
    sent: ChatMessage | str | None


class TurnView(Struct, frozen=True):
    """One turn for people to read. The arrays are those of a `Turn`."""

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


async def outline(rollout: Rollout) -> Outline:
    damaged = await rollout.damaged_turns()
    summary, nodes = rollout.summary(), [node for node in rollout.tree.nodes.values() if node.id not in damaged]

    def read() -> Outline:
        lines, versions = [], dict[str, None]()
        for at in range(0, len(nodes), _BATCH):
            for record in rollout.read_records(nodes[at : at + _BATCH]):
                lines.append(_line(record, delivered=rollout.tree.nodes[record.id].delivered))
                versions |= {span.version: None for span in record.tokens.weight_versions}
        return Outline(summary, rollout.options, list(versions), lines)

    return await asyncio.to_thread(read)


def _line(record: TurnRecord, *, delivered: bool) -> TurnLine:
    last, reply = (record.messages or [Message("assistant")])[-1], record.reply
    calls = [f"{call.name}()" for call in reply.calls]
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
    )


async def turn_view(rollout: Rollout, turn_id: str, renderer: Renderer) -> TurnView:
    node = rollout.tree.get(turn_id)
    rival, damaged = node.fork and node.fork.turn, await rollout.damaged_turns()
    rivals = [rollout.tree.nodes[rival]] if rival and rival not in damaged else []
    num_before = rollout.tree.num_messages(node.parent)  # a rival is a sibling, so it starts there too

    def read() -> TurnView:
        record, *others = rollout.read_records([node, *rivals])
        turn = wire_turn(record, rollout.options)
        ids, is_readable = turn.token_ids.tolist(), rollout.model.tokenizer == renderer.fingerprint["tokenizer"]
        return TurnView(
            turn=turn_summary(record, delivered=node.delivered),
            difference=_difference(record, others, num_before),
            seed=None if record.sampling.seed is None else str(record.sampling.seed),
            logprobs_mode=record.logprobs_mode,
            pieces=renderer.pieces(ids) if is_readable else [f"[{id}]" for id in ids],
            token_ids=turn.token_ids,
            mask=turn.mask,
            is_content=turn.is_content,
            logprobs=turn.logprobs,
            mm_token_type_ids=turn.mm_token_type_ids,
        )

    return await asyncio.to_thread(read)


def _difference(record: TurnRecord, rivals: Sequence[TurnRecord], num_before: int) -> Difference | None:
    if record.fork is None:
        return None
    rival = rivals[0] if rivals else None
    if record.fork.reason in ("tools_changed", "template_kwargs_changed"):
        return Difference(_setup_text(rival.setup if rival else None), _setup_text(record.setup))
    at = record.fork.message - num_before
    sent = _message_at(record.messages, at)
    if sent and record.fork.reason == "reasoning_dropped":  # it was the template that left it out
        sent = structs.replace(sent, reasoning_content=None)
    return Difference(_message_at([*rival.messages, rival.reply], at) if rival else None, sent)


def _message_at(messages: Sequence[Message], at: int) -> ChatMessage | None:
    return chat_message(messages[at]) if 0 <= at < len(messages) else None


def _setup_text(setup: Setup | None) -> str:
    """Keys are sorted, since their order makes no fork."""
    return msgspec.json.format(msgspec.json.encode(setup or Setup(), order="sorted")).decode()
