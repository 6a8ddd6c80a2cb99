"""Find the deepest stored turn that a resent history continues, and say why it forks if it does."""

from collections.abc import Sequence
from itertools import compress, count
from operator import ne

from msgspec import Struct

from turnbridge.rollout.marks import Mark
from turnbridge.rollout.tree import Node, Tree
from turnbridge.wire.tokens import Fork, ForkReason


class Match(Struct, frozen=True):
    parent: str | None
    num_matched: int
    """How many of the marks the branch through `parent` accounts for. At least one is left for the tail."""
    fork: Fork | None


def match_history(tree: Tree, marks: Sequence[Mark], after: str | None = None, offset: int = 0) -> Match:
    """`marks` follow the turn `after`, whose branch has `offset` marks. From the root, the first is the setup's."""
    reached: list[tuple[str | None, int]] = [(after, 0)]
    shared_by: dict[str, int] = {}
    for turn_id, at in reached:  # grows as it is walked
        for child in tree.children(turn_id):
            end = at + len(child.marks)
            shared_by[child.id] = _num_shared(marks[at:end], child.marks)
            if end < len(marks) and shared_by[child.id] == len(child.marks):
                reached.append((child.id, end))
    depth = max(at for _, at in reached)
    deepest = [turn_id for turn_id, at in reached if at == depth]
    seen = {turn_id for turn_id in deepest if turn_id not in tree.undelivered} or set(deepest)
    parent = deepest[0] if len(deepest) == 1 else next(turn_id for turn_id in reversed(tree.nodes) if turn_id in seen)
    shared = [(shared_by[child.id], child) for child in reversed(tree.children(parent))]
    return Match(parent, depth, _fork(shared, marks, parent, depth, offset))


def _num_shared(sent: Sequence[Mark], stored: Sequence[Mark]) -> int:
    """Most marks are plainly equal, and cost no step of Python."""
    unequal = compress(count(), map(ne, sent, stored))
    return next((at for at in unequal if not sent[at].repeats(stored[at])), len(sent))


def _fork(
    shared: list[tuple[int, Node]], marks: Sequence[Mark], parent: str | None, at: int, offset: int
) -> Fork | None:
    """`shared` has the parent's children, newest first, each with how many of its marks the history repeats."""
    for num_shared, child in shared:
        if num_shared == len(child.marks) - 1 == len(marks) - at:
            return child.fork  # the same request, sampled again
    if not shared:
        written = (index for index in range(at, len(marks)) if marks[index].role == "assistant")
        first = next(written, None)
        return Fork("reply_inserted", offset + first - 1, None) if parent and first is not None else None
    num_shared, child = max(shared, key=lambda pair: pair[0])
    index = min(num_shared, len(child.marks) - 1)
    sent = marks[at + index] if at + index < len(marks) else None
    return Fork(_reason(sent, child.marks[index]), max(offset + at + index - 1, 0), child.id)


def _reason(sent: Mark | None, stored: Mark) -> ForkReason:
    if sent is None:
        return "message_changed"
    if sent.role == "setup":
        return "tools_changed" if sent.extra != stored.extra else "template_kwargs_changed"
    if "system" in (sent.role, stored.role):
        return "system_changed"
    if sent.role != stored.role or sent.repeats(stored):
        return "reply_inserted" if sent.role == "assistant" else "message_changed"
    if sent.role != "assistant":
        return "media_changed" if sent.extra != stored.extra else "message_changed"
    if not sent.has_text_of(stored):
        return "reply_changed"
    return "tool_call_changed" if sent.extra != stored.extra else "reasoning_changed"
