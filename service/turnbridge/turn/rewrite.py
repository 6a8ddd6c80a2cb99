"""The requests whose parent or tail is not simply what was sent. A plain turn never comes here.

- A prefill may continue a stored reply that was cut, and then goes on from that reply's own tokens.
- `earlier_reasoning: "template"` starts a branch where the template would drop earlier reasoning.
- `media_window` starts a branch that holds only the newest media.
"""

from collections.abc import Sequence

from msgspec import structs

from turnbridge.chat import Attachment, Message, join_messages
from turnbridge.errors import InvalidRequest, UnsupportedContent
from turnbridge.history.digests import digest_tail
from turnbridge.history.match import count_shared, request_sizes
from turnbridge.render import Renderer
from turnbridge.rollout.records import TurnRecord, conversation
from turnbridge.rollout.tree import Branch, Digest
from turnbridge.store import Rollout
from turnbridge.turn.plan import TurnRequest
from turnbridge.wire.tokens import Fork


async def rewritten(request: TurnRequest, rollout: Rollout, renderer: Renderer) -> TurnRequest:
    if request.continues:
        request = await _with_prefill(request, rollout)
        if request.extends_reply:
            return request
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
        start, messages = 0, _with_newest_media(history, window.keep)
        index = next(at for at, message in enumerate(history) if any(message.attachments))
        fork = Fork("media_window", index, records[0].id if records else None)
    else:
        start = next(at for at, record in enumerate(records) if any(each.reasoning for each in conversation([record])))
        while records[start].extends_reply:
            start -= 1
        messages, index = (
            conversation(records[start:]) + request.messages,
            next(at for at, message in enumerate(history) if message.reasoning),
        )
        fork = Fork("reasoning_dropped", index, records[start].id)

    # The new turn gets the digests of the history as it was sent, so that a harness's next request finds it.
    tail = request.digests or digest_tail(request.messages, branch, renderer.split_reasoning)
    kept = {item.hash for message in messages for item in message.attachments}
    return structs.replace(
        request,
        parent=records[start].parent if records else None,
        messages=messages,
        files={key: file for key, file in request.files.items() if key in kept},
        setup=branch.setup,
        digests=_digests_of(records[start:], rollout) + tail,
        fork=fork,
    )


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


async def _with_prefill(request: TurnRequest, rollout: Rollout) -> TurnRequest:
    last = request.messages[-1] if request.messages else Message("assistant")
    if last.role != "assistant":
        raise InvalidRequest("continue_final_message needs an assistant message at the end.", last.origin or None)
    if (
        request.constraint
        or request.sampling.structured_outputs
        or (rollout.options.sampling or request.sampling).structured_outputs
    ):
        raise InvalidRequest(
            "A prefill cannot go with a grammar, which would start again after it.", last.origin or None
        )

    # A harness sends the whole message so far, so it is looked for among the cut replies to the same request.
    cut = await _cut_replies(request, rollout) if request.is_from_harness else []
    found = [(record, more) for record in cut if (more := _added_to(record, last))]
    if found:
        record, more = max(
            found,
            key=lambda pair: (
                pair[0].id == last.turn_id,
                -len(pair[1].text) - len(pair[1].reasoning or ""),
                pair[0].created_at,
            ),
        )
        stored = record.whole_reply
        prefill = structs.replace(stored, parts=last.parts, reasoning=last.reasoning or stored.reasoning)
        return _extending(request, record, more, prefill)

    if request.parent and len(request.messages) <= 1:
        (record,) = await rollout.records([rollout.tree.nodes[request.parent]])
        if record.carry.stop_token is None:
            stored = record.whole_reply
            more = (
                Message("assistant")
                if (last.text, last.reasoning or stored.reasoning) == (stored.text, stored.reasoning)
                else last
            )
            if more.calls or any(more.attachments) or (more.reasoning and not record.carry.open_reasoning):
                raise UnsupportedContent("Only text can be added to a cut reply here.", last.origin or None)
            return _extending(
                request, record, more, join_messages([stored, Message("assistant", (_stop_string(record),)), more])
            )
    if not request.messages:
        raise InvalidRequest("There is nothing to continue: the parent's reply was not cut.", "messages")
    if last.calls:
        raise UnsupportedContent("A prefill cannot hold whole tool calls. Send their results.", last.origin or None)
    return structs.replace(request, prefill=last)


def _extending(request: TurnRequest, record: TurnRecord, more: Message, prefill: Message) -> TurnRequest:
    messages = [more] if more.text or more.reasoning else []
    return structs.replace(
        request, parent=record.id, messages=messages, prefill=prefill, extends_reply=True, digests=None, fork=None
    )


async def _cut_replies(request: TurnRequest, rollout: Rollout) -> list[TurnRecord]:
    before, tree, damaged = (request.digests or [])[:-1], rollout.tree, await rollout.damaged_turns()
    nodes = [
        node
        for child in tree.children[request.parent]
        if not child.extends_reply and len(before) in request_sizes(child)
        if count_shared(before, child.digests) == len(before)
        for node in (child, *tree.continuations.get(child.id, ()))
        if node.id not in damaged
    ]
    return [record for record in await rollout.records(nodes) if record.carry.stop_token is None]


def _stop_string(record: TurnRecord) -> str:
    """The stop string that is in the reply's tokens and not in its text."""
    stop = record.stop_reason
    return (
        stop
        if isinstance(stop, str) and record.finish_reason != "length" and not record.reply.text.endswith(stop)
        else ""
    )


def _added_to(record: TurnRecord, sent: Message) -> Message | None:
    """What `sent` adds to a cut reply. None if it does not start with that reply."""
    stored = record.whole_reply
    text, reasoning = stored.text + _stop_string(record), stored.reasoning or ""
    more_text = "" if sent.text == text.rstrip() else sent.text.removeprefix(text)
    more_reasoning = (sent.reasoning or reasoning).removeprefix(reasoning)
    fits = (
        (sent.text.startswith(text) or sent.text == text.rstrip())
        and (sent.reasoning or reasoning).startswith(reasoning)
        and (record.carry.open_reasoning or not more_reasoning.strip())
        and (text or sent.reasoning or not sent.text)  # any text starts with an empty one
        and [call.name for call in sent.calls] == [call.name for call in stored.calls]
        and not any(sent.attachments)
    )
    reasoning_added = more_reasoning if record.carry.open_reasoning else ""
    return Message("assistant", (more_text,), reasoning_added or None, origin=sent.origin) if fits else None
