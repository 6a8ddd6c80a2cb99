"""Finds the deepest stored turn that a history continues, and says why it forks if it does."""

from collections.abc import Collection, Iterator, Sequence
from itertools import compress, count
from operator import ne
from typing import Any

from msgspec import Struct

from turnbridge.chat import Call, Message
from turnbridge.history.digests import SplitReasoning, digest, digest_messages, repeats
from turnbridge.rollout.tree import Digest, Node, Tree
from turnbridge.wire.tokens import Fork, ForkReason


class History(Struct, frozen=True, kw_only=True):
    """A sent history without its text. It starts with its setup, unless it follows the turn `after`."""

    after: str | None = None
    digests: list[Digest] = []
    ids: list[tuple[str, ...]] = []
    """For each digest: the turn id and the call ids that the message came with."""
    calls: tuple[Call, ...] = ()
    """Those of its last assistant message."""
    chain: bytes
    """A hash of all the digests."""

    @classmethod
    def of_setup(cls, setup: Digest) -> "History":
        return cls(digests=[setup], ids=[()], chain=digest(setup))

    def extended(self, messages: Sequence[Message], split: SplitReasoning, tools: list[dict[str, Any]]) -> "History":
        digests, chain = digest_messages(messages, self.calls, split, tools), self.chain
        for each in digests:
            chain = digest((chain, each))
        ids = [(message.turn_id or "", *(call.id for call in message.calls)) for message in messages]
        calls = last_calls(messages, self.calls)
        return History(after=self.after, digests=self.digests + digests, ids=self.ids + ids, calls=calls, chain=chain)


def last_calls(messages: Sequence[Message], earlier: tuple[Call, ...]) -> tuple[Call, ...]:
    return next((message.calls for message in reversed(messages) if message.role == "assistant"), earlier)


class Match(Struct, frozen=True):
    parent: str | None
    num_matched: int
    """How many of the digests the branch through `parent` accounts for. At least one is left for the tail."""
    fork: Fork | None
    other_parents: tuple[str, ...]
    """Delivered turns that fit the history as well as `parent` does."""
    digests: list[Digest]
    ends: dict[str | None, int]
    """For each turn that fits: how many of the digests its branch accounts for."""

    def digests_after(self, turn_id: str | None) -> list[Digest] | None:
        return self.digests[self.ends[turn_id] :] if turn_id in self.ends else None


def match_history(tree: Tree, history: History, excluded: Collection[str] = ()) -> Match:
    """Of turns that fit equally well, it takes the one that the history names, or else the newest delivered one."""
    sent = history.digests
    at, turns = 0, [tree.nodes[history.after]] if history.after else []
    children = tree.children[history.after]
    ahead: dict[int, list[Node]] = {}  # the turns that fit, by how many digests their branches account for
    ends: dict[str | None, int] = {history.after: 0}
    while True:
        # Most of a history is a plain chain of turns, each sent back exactly. That needs none of the choices below.
        while len(children) == 1 and not (ahead or excluded or tree.continuations):
            end = at + len((child := children[0]).digests)
            if end >= len(sent) or sent[at:end] != child.digests:
                break
            at, turns, ends[child.id], children = end, children, end, tree.children[child.id]
        for child in children:
            if end := _end_of(child, sent, at):
                ahead.setdefault(end, []).append(child)
            if child.id in tree.continuations:
                for end, later in _continuations(tree, child, sent, at):
                    ahead.setdefault(end, []).append(later)
        if not ahead:
            break
        end = min(ahead)
        fitting, children = ahead.pop(end), []
        if len(fitting) > 1:
            ids = set(history.ids[end - 1])
            fitting = [turn for turn in fitting if turn.id in ids or not ids.isdisjoint(turn.call_ids)] or fitting
        if excluded:  # only now, or a history that names an excluded turn would get its twin
            fitting = [turn for turn in fitting if turn.id not in excluded]
        for turn in fitting:
            at, turns, ends[turn.id] = end, fitting, end
            children += tree.children[turn.id]

    best = [turn.id for turn in turns if turn.delivered] or [turn.id for turn in turns]
    if len(best) > 1:
        best = list(filter(set(best).__contains__, tree.nodes))  # oldest first
    parent = best.pop() if best else None
    rivals = [child for child in reversed(tree.children[parent]) if child.id not in excluded]
    return Match(parent, at, _fork(tree, parent, rivals, sent[at:]), tuple(best), sent, ends)


def _end_of(turn: Node, sent: list[Digest], at: int) -> int:
    """Where the turn ends if the history repeats it from `at` and goes on after it. Otherwise 0."""
    stored = turn.digests
    end = at + len(stored)
    if end < len(sent) and sent[at:end] == stored:
        return end
    num_shared = count_shared(sent[at:end], stored)
    if num_shared == len(stored):
        return end if end < len(sent) else 0
    is_joined = (
        turn.joined
        and not turn.extends_reply
        and num_shared >= len(stored) - 2
        and end <= len(sent)
        and repeats(sent[end - 2], turn.joined)
    )
    return end - 1 if is_joined else 0


def _continuations(tree: Tree, turn: Node, sent: list[Digest], at: int) -> Iterator[tuple[int, Node]]:
    """The continuations of this turn's cut reply that the history repeats as one message, each with its end."""
    for size in turn.request_sizes:
        if at + size + 1 < len(sent) and count_shared(sent[at : at + size], turn.digests) == size:
            fitting = (
                later
                for later in tree.continuations[turn.id]
                if later.joined and repeats(sent[at + size], later.joined)
            )
            yield from ((at + size + 1, later) for later in fitting)


def count_shared(sent: list[Digest], stored: list[Digest]) -> int:
    """Only digests that are not plainly equal cost a step of Python."""
    for at in compress(count(), map(ne, sent, stored)):
        if not repeats(sent[at], stored[at]):
            return at
    return min(len(sent), len(stored))


def _fork(tree: Tree, parent: str | None, rivals: list[Node], tail: list[Digest]) -> Fork | None:
    """`rivals` are the parent's children, newest first."""
    shared = [(count_shared(tail, rival.digests), rival) for rival in rivals]
    for num_shared, rival in shared:
        if num_shared == len(rival.digests) - 1 == len(tail):
            return rival.fork  # the same request, sampled again
    if not shared:
        written = next((at for at, each in enumerate(tail) if each.role == "assistant"), None)
        is_inserted = parent and written is not None
        return Fork("reply_inserted", tree.num_messages(parent) + (written or 0), None) if is_inserted else None
    num_shared, rival = max(shared, key=lambda pair: pair[0])
    at = min(num_shared, len(rival.digests) - 1)
    index = tree.num_messages(parent) + at if parent else max(at - 1, 0)  # a root's first digest is no message
    return Fork(_reason(tail[at] if at < len(tail) else None, rival.digests[at]), index, rival.id)


def _reason(sent: Digest | None, stored: Digest) -> ForkReason:
    if sent is None:
        return "message_changed"
    if sent.role == "setup":
        return "tools_changed" if sent.extra != stored.extra else "template_kwargs_changed"
    if "system" in (sent.role, stored.role):
        return "system_changed"
    if sent.role != stored.role or repeats(sent, stored):
        return "reply_inserted" if sent.role == "assistant" else "message_changed"
    if sent.role != "assistant":
        return "media_changed" if sent.extra != stored.extra else "message_changed"
    if not any(text == other for text, _ in sent.readings for other, _ in stored.readings):
        return "reply_changed"
    return "tool_call_changed" if sent.extra != stored.extra else "reasoning_changed"
