"""A rollout as people read it: its outline, and one turn with its token texts."""

import asyncio
from collections.abc import Sequence

import msgspec
from msgspec import structs

from turnbridge.bridge.export import turn_summary
from turnbridge.bridge.live import LiveRollout
from turnbridge.chat import Message, Setup
from turnbridge.media.outgoing import chat_message, hash_url
from turnbridge.render import Renderer
from turnbridge.rollout.flatten import StoredTurn, wire_turn
from turnbridge.rollout.records import TurnRecord
from turnbridge.store import Store
from turnbridge.wire.inspector import Difference, Outline, TurnLine, TurnView
from turnbridge.wire.messages import ChatMessage

_PREVIEW_CHARS = 80
_BATCH = 64  # records in memory at a time


async def outline(rollout: LiveRollout, store: Store) -> Outline:
    summary, nodes = store.index.summary(rollout.row), list(rollout.tree.nodes.values())
    undelivered = set(rollout.tree.undelivered)

    def read() -> Outline:
        lines, versions = [], dict[str, None]()
        for at in range(0, len(nodes), _BATCH):
            for record in store.records(rollout.row, nodes[at : at + _BATCH]):
                lines.append(_line(record, delivered=record.id not in undelivered))
                versions |= {span.version: None for span in record.tokens.weight_versions}
        return Outline(summary, rollout.options, list(versions), lines)

    return await asyncio.to_thread(read)


def _line(record: TurnRecord, *, delivered: bool) -> TurnLine:
    last, reply = record.messages[-1], record.reply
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


async def turn_view(rollout: LiveRollout, turn_id: str, store: Store, renderer: Renderer) -> TurnView:
    tree = rollout.tree
    node, delivered = tree.get(turn_id), turn_id not in tree.undelivered
    rivals = [tree.nodes[node.fork.turn]] if node.fork and node.fork.turn else []
    # Every message has one mark, and a root has one more for its setup. A rival is a sibling, so it starts there too.
    num_before = max(sum(len(above.marks) for above in tree.path(node.parent)) - 1, 0)

    def read() -> TurnView:
        stored, *others = map(StoredTurn, store.records(rollout.row, [node, *rivals]))
        record, turn = stored.record, wire_turn(stored, rollout.options.train_constrained)
        return TurnView(
            turn=turn_summary(record, delivered=delivered),
            difference=_difference(record, others, num_before),
            seed=None if record.sampling.seed is None else str(record.sampling.seed),
            logprobs_mode=record.logprobs_mode,
            pieces=renderer.pieces(turn.token_ids.tolist()),
            token_ids=turn.token_ids,
            mask=turn.mask,
            is_content=turn.is_content,
            logprobs=turn.logprobs,
            mm_token_type_ids=turn.mm_token_type_ids,
        )

    return await asyncio.to_thread(read)


def _difference(record: TurnRecord, rivals: Sequence[StoredTurn], num_before: int) -> Difference | None:
    if record.fork is None:
        return None
    rival = rivals[0].record if rivals else None
    if record.fork.reason in ("tools_changed", "template_kwargs_changed"):
        return Difference(_setup_text(rival.setup if rival else None), _setup_text(record.setup))
    at = record.fork.message - num_before
    sent = _message_at(record.messages, at)
    if sent and record.fork.reason == "reasoning_dropped":  # it was the template that left it out
        sent = structs.replace(sent, reasoning_content=None)
    return Difference(_message_at([*rival.messages, rival.reply], at) if rival else None, sent)


def _message_at(messages: Sequence[Message], at: int) -> ChatMessage | None:
    return chat_message(messages[at], hash_url) if 0 <= at < len(messages) else None


def _setup_text(setup: Setup | None) -> str:
    """Keys are sorted, since their order makes no fork."""
    return msgspec.json.format(msgspec.json.encode(setup or Setup(), order="sorted")).decode()
