"""Which branches of a rollout become samples, and in which of them each turn trains."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

from msgspec import Struct

from turnbridge.rollout.tree import Digest, Node, Tree

_GOES_ON = object()
"""In the trie of `_thrown_away`: some request has another message here, and it is not an assistant's."""


class Selected(Struct, frozen=True, gc=False):
    """One sample to make."""

    leaf: str
    is_abandoned: bool
    trained: frozenset[str]
    """The turns of its branch that are in its loss. No other sample of the export has them."""


def select(
    tree: Tree,
    *,
    picked: Collection[str] = (),
    damaged: Collection[str] = (),
    labels: Collection[str] = (),
    abandoned: bool | None = None,
) -> list[Selected]:
    """The samples of an export, oldest first. `picked` are the turns to end at, and by default the leaves are.

    `labels` and `abandoned` choose turns. Each turn that passes trains exactly once, and the others are only context.
    """
    dead_ends = abandoned_turns(tree)
    wanted = {
        node.id
        for node in tree.nodes.values()
        if (not labels or node.label in labels) and abandoned in (None, node.id in dead_ends) and node.id not in damaged
    }
    ends = wanted.intersection(picked) if picked else {node.id for node in tree.leaves(wanted)}
    leaves = [turn_id for turn_id in tree.nodes if turn_id in ends]

    seen: set[str] = set()
    trained: dict[str, frozenset[str]] = {}
    for leaf in sorted(leaves, key=dead_ends.__contains__):  # a dead end gets only the turns that no other branch has
        own: list[str] = []
        at: str | None = leaf
        while at is not None and at not in seen:
            own.append(at)
            at = tree.nodes[at].parent
        seen.update(own)
        trained[leaf] = frozenset(wanted.intersection(own))
    return [Selected(leaf, leaf in dead_ends, trained[leaf]) for leaf in leaves]


def abandoned_turns(tree: Tree) -> set[str]:
    """The turns whose reply the harness threw away, and then asked again with more messages."""
    abandoned: set[str] = set()
    for siblings in tree.successors.values():
        for first in _thrown_away(siblings) if len(siblings) > 1 else ():
            pieces = [first, *tree.continuations.get(first.id, ())]  # one reply, if it was cut and went on
            ids = {node.id for node in pieces}
            if all(later.id in ids for node in pieces for later in tree.successors[node.id]):
                abandoned |= ids
    return abandoned


def _thrown_away(siblings: Sequence[Node]) -> Iterator[Node]:
    """The requests go into a trie, newest first, so that many siblings are not compared in pairs.

    An assistant message in the reply's place is the reply, perhaps edited. The harness used it, so it does not count.
    """
    trie: dict[object, Any] = {}
    for node in reversed(siblings):
        at = before_last = trie
        for message in node.digests[node.num_inherited : -1]:
            if message.role != "assistant":
                at[_GOES_ON] = True
            before_last, at = at, at.setdefault(_without_reasoning(message), {})
        has_prefill = node.joined and not node.extends_reply
        if _GOES_ON in at or (has_prefill and _GOES_ON in before_last):
            yield node


def _without_reasoning(message: Digest) -> tuple[str, bytes, bytes]:
    return message.role, message.extra, message.readings[-1][0]
