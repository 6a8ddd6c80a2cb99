"""Starts a new branch with the history rendered again, where a rollout's options ask for that.

- `media_window` does it to hold only the newest media.
- `earlier_reasoning: "template"` does it where the template would drop earlier reasoning.
"""

from collections.abc import Sequence

from msgspec import structs

from turnbridge.chat import Attachment, Message
from turnbridge.history.digests import digest_tail
from turnbridge.render import Renderer
from turnbridge.rollout.records import TurnRecord, conversation
from turnbridge.rollout.tree import Branch, Digest, Rebuilt
from turnbridge.store import Rollout
from turnbridge.turn.plan import TurnRequest
from turnbridge.wire.tokens import Fork


async def rebuilt_if_due(request: TurnRequest, rollout: Rollout, renderer: Renderer) -> TurnRequest:
    options = rollout.options
    branch = await rollout.branch(request.parent) if request.parent else Branch(request.setup)
    num_media = len(branch.media) + sum(1 for message in request.messages for _ in message.attachments)
    window = options.media_window if options.media_window and num_media > options.media_window.max else None
    follows_template = options.earlier_reasoning == "template" and branch.has_reasoning
    if not (window or (follows_template and renderer.drops_reasoning(branch.setup, request.messages, branch.previous))):
        return request

    records = await rollout.records(rollout.tree.path(request.parent))
    history = conversation(records) + request.messages
    if window:
        messages = _with_newest_media(history, window.keep)
        index = next(at for at, message in enumerate(history) if any(message.attachments))
        fork = Fork("media_window", index, records[0].id if records else None)
    else:
        records = _from_first_reasoning(records)
        messages = conversation(records) + request.messages
        index = next(at for at, message in enumerate(history) if message.reasoning)
        fork = Fork("reasoning_dropped", index, records[0].id)

    # The new turn gets the digests of the history as it was sent, so that a harness's next request finds it.
    parent = records[0].parent if records else None
    tail = request.digests or digest_tail(request.messages, branch, renderer.split_reasoning)
    sent = request.match and request.match.digests_after(parent)
    digests = sent or _digests_of(records, rollout) + tail
    kept = {item.hash for message in messages for item in message.attachments}
    return structs.replace(
        request,
        parent=parent,
        messages=messages,
        files={key: file for key, file in request.files.items() if key in kept},
        setup=branch.setup,
        digests=digests,
        fork=fork,
        rebuilt=Rebuilt(request.parent, len(digests) - len(tail)),
    )


def _from_first_reasoning(records: list[TurnRecord]) -> list[TurnRecord]:
    start = next(at for at, record in enumerate(records) if any(each.reasoning for each in conversation([record])))
    while records[start].extends_reply:
        start -= 1
    return records[start:]


def _with_newest_media(messages: Sequence[Message], keep: int) -> list[Message]:
    kept = []
    for message in reversed(messages):
        parts: list[str | Attachment] = []
        for part in reversed(message.parts):
            keep -= isinstance(part, Attachment)
            if isinstance(part, str) or keep >= 0:
                parts.append(part)
        is_whole = len(parts) == len(message.parts)
        kept.append(message if is_whole else structs.replace(message, parts=tuple(reversed(parts)) or ("",)))
    return kept[::-1]


def _digests_of(records: Sequence[TurnRecord], rollout: Rollout) -> list[Digest]:
    """With a prefill and its continuations as one message, as in `conversation`."""
    digests: list[Digest] = []
    for record in records:
        node = rollout.tree.nodes[record.id]
        if record.prefill and node.joined:
            digests = [*(digests[:-1] if record.extends_reply else digests + node.digests[:-2]), node.joined]
        else:
            digests += node.digests
    return digests
