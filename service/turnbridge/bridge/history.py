"""Place a harness's messages in a rollout's tree, from the root or from where an earlier request got to."""

from collections.abc import Sequence
from itertools import accumulate, takewhile

from msgspec import Struct, structs

from turnbridge.bridge.shortcuts import Position
from turnbridge.chat import Call, Message, Setup
from turnbridge.rollout.history import Match, match_history
from turnbridge.rollout.marks import Mark, SplitReasoning, digest, mark_messages
from turnbridge.rollout.tree import Tree


class History(Struct, frozen=True):
    """The messages that follow `start`."""

    start: Position
    messages: list[Message]
    marks: list[Mark]
    """The start's pending ones, then one for each message."""
    chains: list[bytes]
    """The chain at the start, then after each message."""

    @classmethod
    def read(cls, start: Position, messages: list[Message], split: SplitReasoning, setup: Setup) -> "History":
        marks = mark_messages(messages, start.calls, split, setup.tools)
        chains = accumulate(marks, lambda chain, mark: digest((chain, mark)), initial=start.chain)
        return cls(start, messages, start.pending + marks, list(chains))

    def match(self, tree: Tree) -> Match:
        return match_history(tree, self.marks, self.start.turn, self.start.offset)

    def is_settled_by(self, match: Match, tree: Tree) -> bool:
        """Whether a match from a checkpoint is the one that a walk from the root would find.

        With no reply left in the tail no turn can be deeper, so only a twin on another branch could be preferred.
        """
        if match.fork or match.num_matched < len(self.start.pending) or match.parent in tree.undelivered:
            return False
        if any(mark.role == "assistant" for mark in self.marks[match.num_matched :]):
            return False
        assert match.parent
        reply, above = self.marks[match.num_matched - 1], tree.nodes[match.parent].parent
        newer = takewhile(lambda node: node.id != match.parent, reversed(tree.nodes.values()))
        return not any(node.parent != above and reply.repeats(node.marks[-1]) for node in newer)

    def tail(self, match: Match, stored_calls: Sequence[Call]) -> list[Message]:
        """Results get the ids of the parent's `stored_calls`, by which templates find each one's tool."""
        at = max(match.num_matched - len(self.start.pending), 0)
        tail, sent_calls = self.messages[at:], self._calls_after(at)
        stored_ids = {sent.id: stored.id for sent, stored in zip(sent_calls, stored_calls, strict=False)}
        if len(stored_ids) < len(sent_calls):  # ids that repeat say no more than the order of the results does
            stored_ids = dict.fromkeys(stored_ids, "")
        for index, message in enumerate(takewhile(lambda message: message.role != "assistant", tail)):
            if message.call_id and (id := stored_ids.get(message.call_id, message.call_id)) != message.call_id:
                tail[index] = structs.replace(message, call_id=id or None)
        return tail

    def position_after(self, num_messages: int, match: Match, tree: Tree) -> Position:
        """It leaves at least one mark pending, so that the choice between twin replies is made again."""
        end = len(self.start.pending) + num_messages
        turn, at = match.parent, match.num_matched
        while at >= end and turn is not None:
            node = tree.nodes[turn]
            turn, at = node.parent, at - len(node.marks)
        calls = self._calls_after(num_messages)
        return Position(turn, self.start.offset + at, self.marks[at:end], calls, self.chains[num_messages])

    def _calls_after(self, num_messages: int) -> tuple[Call, ...]:
        """Those of the last reply so far."""
        replies = (message for message in reversed(self.messages[:num_messages]) if message.role == "assistant")
        return next((reply.calls for reply in replies), self.start.calls)


def root_position(setup: Mark) -> Position:
    return Position(pending=[setup], chain=digest(setup))
