"""The two sides of a fork, reduced to what matching compares, so that whatever still differs is a cause of the fork.

It follows the rules of `history/digests.py`.
"""

from collections.abc import Collection, Sequence
from typing import Annotated, Literal

import msgspec
from msgspec import Struct, structs

from turnbridge.chat import Attachment, Message, Modality, Setup
from turnbridge.history.digests import SplitReasoning, compared_arguments
from turnbridge.rollout.flatten import chat_message
from turnbridge.rollout.records import TurnRecord, conversation
from turnbridge.rollout.tree import Node, Tree
from turnbridge.store import Rollout
from turnbridge.wire import doc
from turnbridge.wire.messages import ChatMessage


class Section(Struct, frozen=True):
    kind: Literal["role", "name", "answers", "reasoning", "text", "call", "setup", Modality]
    text: Annotated[str, doc("For a media file, its hash.")]


class Difference(Struct, frozen=True):
    """The message at which a turn forked. Changed tools or template arguments are JSON text.

    A side is null where it has no such message. Its sections leave out what cannot cause a fork.
    """

    stored: ChatMessage | str | None
    sent: ChatMessage | str | None
    stored_sections: list[Section]
    sent_sections: list[Section]


class ForkSite(Struct, frozen=True):
    """What a fork's difference needs of the tree, which only the event loop may read."""

    root: Node
    rivals: list[Node]
    """The turns that hold the stored side. There are none if they are damaged."""
    num_before: int
    """The number of messages before both the turn and its rivals."""
    open_calls: tuple[str, ...]
    """The ids of the parent's tool calls."""

    @classmethod
    def of(cls, tree: Tree, node: Node, damaged: Collection[str]) -> "ForkSite":
        rivals = [tree.nodes[node.fork.turn]] if node.fork and node.fork.turn else []
        if node.fork and node.fork.reason == "media_window":  # the oldest file can be in any turn of the old branch
            rivals = tree.path(node.requested_parent)
        return cls(
            root=tree.path(node.id)[0],
            rivals=[rival for rival in rivals if rival.id not in damaged],
            num_before=tree.num_messages(node.parent),
            open_calls=tree.nodes[node.parent].call_ids if node.parent else (),
        )


def read_difference(rollout: Rollout, record: TurnRecord, site: ForkSite, split: SplitReasoning) -> Difference | None:
    if record.fork is None:
        return None
    root, *rivals = rollout.read_records([site.root, *site.rivals])
    reason, at = record.fork.reason, record.fork.message - site.num_before
    if reason in ("tools_changed", "template_kwargs_changed"):
        old, new = (_json(setup or Setup(), indent=2) for setup in (rivals[0].setup if rivals else None, record.setup))
        return Difference(old, new, [Section("setup", old)], [Section("setup", new)])

    held = conversation(rivals) if reason == "media_window" else [m for r in rivals for m in (*r.messages, r.reply)]
    stored, sent = _message_at(held, at), _message_at(record.messages, at)
    before, after = (_sections(message, root.setup or Setup(), split) if message else [] for message in (stored, sent))
    if sent and reason == "reasoning_dropped":  # it was the template that left it out
        sent, after = structs.replace(sent, reasoning=None), _without_reasoning(after)
    elif sent and after == _without_reasoning(after):  # a harness may leave reasoning out
        before = _without_reasoning(before)
    # Harnesses may rename calls. Two ids surely mean two calls if both are the parent's, or if nothing else differs.
    answered = [message.call_id or "" for message in (stored, sent) if message]
    if len(set(answered)) == 2 and (before == after or set(answered) <= set(site.open_calls)):
        for sections, call_id in zip((before, after), answered, strict=True):
            sections.insert(1, Section("answers", call_id))
    return Difference(chat_message(stored) if stored else None, chat_message(sent) if sent else None, before, after)


def _message_at(messages: Sequence[Message], at: int) -> Message | None:
    return messages[at] if 0 <= at < len(messages) else None


def _sections(message: Message, setup: Setup, split: SplitReasoning) -> list[Section]:
    if message.role != "assistant":
        sections = [Section("name", message.name or ""), *map(_part, message.parts)]
    else:
        inline, text = split(message.text)
        calls = [f"{call.name}({_json(compared_arguments(call, setup.tools))})" for call in message.calls]
        sections = [
            Section("reasoning", (inline or "").strip() or (message.reasoning or "").strip()),
            Section("text", text.strip()),
            *map(_part, message.attachments),
            *(Section("call", call) for call in calls),
        ]
    return [Section("role", message.role), *(section for section in sections if section.text)]


def _part(part: str | Attachment) -> Section:
    return Section("text", part) if isinstance(part, str) else Section(part.modality, part.hash)


def _without_reasoning(sections: list[Section]) -> list[Section]:
    return [section for section in sections if section.kind != "reasoning"]


def _json(value: object, indent: int = 0) -> str:
    """Keys are sorted, since their order makes no fork."""
    return msgspec.json.format(msgspec.json.encode(value, order="sorted"), indent=indent).decode()
