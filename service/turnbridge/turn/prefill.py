"""What a request to continue an assistant message goes on from: a stored reply that was cut, or else its own text."""

from msgspec import structs

from turnbridge.chat import Message, join_messages
from turnbridge.errors import InvalidRequest, UnsupportedContent
from turnbridge.history.match import count_shared
from turnbridge.rollout.records import TurnRecord
from turnbridge.store import Rollout
from turnbridge.turn.plan import TurnRequest

_NOTHING = Message("assistant")


async def with_prefill(request: TurnRequest, rollout: Rollout) -> TurnRequest:
    last = request.messages[-1] if request.messages else _NOTHING
    param = last.origin or None
    if last.role != "assistant":
        raise InvalidRequest("continue_final_message needs an assistant message at the end.", param)
    samplings = (request.sampling, rollout.options.sampling)
    if request.constraint or any(each and each.structured_outputs for each in samplings):
        raise InvalidRequest("A prefill cannot go with a grammar, which would start again after it.", param)

    if request.is_from_harness and (continuation := await _of_resent_reply(request, rollout)):
        return continuation
    if request.parent and len(request.messages) <= 1:
        (parent,) = await rollout.records([rollout.tree.nodes[request.parent]])
        if parent.carry.num_open:
            return _of_parent(request, parent, last)
        if parent.carry.stop_token is None and not request.is_from_harness:
            raise InvalidRequest("This reply was cut in stored format 1, which kept too little to go on.", "parent")
    if not request.messages:
        raise InvalidRequest("There is nothing to continue: the parent's reply was not cut.", "messages")
    if last.calls:
        raise UnsupportedContent("A prefill cannot hold whole tool calls. Send their results.", param)
    return structs.replace(request, prefill=last)


def _of_parent(request: TurnRequest, parent: TurnRecord, last: Message) -> TurnRequest:
    """The request names the cut turn. Its message is text to add, unless it only repeats the cut reply."""
    stored = parent.whole_reply
    is_repeat = (last.text, last.reasoning or stored.reasoning) == (stored.text, stored.reasoning)
    more = _NOTHING if is_repeat else last
    if more.calls or any(more.attachments) or (more.reasoning and not parent.carry.open_reasoning):
        raise UnsupportedContent("Only text can be added to a cut reply here.", last.origin or None)
    return _continuing(request, parent, more, join_messages([stored, Message("assistant", (_stop_of(parent),)), more]))


async def _of_resent_reply(request: TurnRequest, rollout: Rollout) -> TurnRequest | None:
    """A harness sends the whole message so far, so it is looked for among the cut replies to the same request."""
    sent = request.messages[-1]
    found = {
        record.id: (record, stored, more)
        for record in await _cut_replies(request, rollout)
        if not _is_same_request(record, sent)
        for stored in (record.joined_reply, record.whole_reply)
        if (more := _added_to(record, stored, sent))
    }
    if not found:
        return None

    def rank(turn_id: str) -> tuple[int, bool]:
        """The reply that accounts for most of the message, and of those the one that its ids name."""
        _, stored, more = found[turn_id]
        is_named = turn_id == sent.turn_id or any(call.id == own.id for call in sent.calls for own in stored.calls)
        return -len(more.text) - len(more.reasoning or ""), is_named

    best = max(map(rank, found))
    *others, newest = (turn_id for turn_id in rollout.tree.nodes if turn_id in found and rank(turn_id) == best)
    record, stored, more = found[newest]
    prefill = structs.replace(stored, parts=sent.parts, reasoning=sent.reasoning or stored.reasoning)
    return structs.replace(_continuing(request, record, more, prefill), other_parents=tuple(others))


def _continuing(request: TurnRequest, cut: TurnRecord, more: Message, prefill: Message) -> TurnRequest:
    messages = [more] if more.text or more.reasoning else []
    return structs.replace(
        request, parent=cut.id, messages=messages, prefill=prefill, extends_reply=True, digests=None, fork=None
    )


async def _cut_replies(request: TurnRequest, rollout: Rollout) -> list[TurnRecord]:
    before, tree, damaged = (request.digests or [])[:-1], rollout.tree, await rollout.damaged_turns()
    nodes = [
        node
        for first in tree.successors[request.parent]
        if not first.extends_reply and first.num_inherited + len(before) in first.request_sizes
        if count_shared(before, first.digests[first.num_inherited :]) == len(before)
        for node in (first, *tree.continuations.get(first.id, ()))
        if node.id not in damaged
    ]
    return [record for record in await rollout.records(nodes) if record.carry.num_open]


def _is_same_request(record: TurnRecord, sent: Message) -> bool:
    """Whether `sent` is the prefill that this turn started from. It then asks for another sample, not for more."""
    own = record.prefill
    return own is not None and (
        (sent.text, sent.reasoning or own.reasoning, len(sent.calls)) == (own.text, own.reasoning, len(own.calls))
    )


def _stop_of(record: TurnRecord) -> str:
    """The stop string that is in the reply's tokens and not in its text."""
    stop = record.stop_reason
    if isinstance(stop, str) and record.finish_reason != "length" and not record.reply.text.endswith(stop):
        return stop
    return ""


def _added_to(record: TurnRecord, stored: Message, sent: Message) -> Message | None:
    """What `sent` adds to `stored`, the record's cut message. None if it does not start with that message."""
    text, reasoning = stored.text + _stop_of(record), stored.reasoning or ""
    sent_text = text if sent.text == text.rstrip() else sent.text  # Anthropic's API makes harnesses strip the end
    sent_reasoning = sent.reasoning or reasoning
    if not (sent_text.startswith(text) and sent_reasoning.startswith(reasoning)):
        return None
    if sent_text and not (text or sent.reasoning):  # any text starts with an empty one, which shows nothing
        return None
    if any(sent.attachments) or [call.name for call in sent.calls] != [call.name for call in stored.calls]:
        return None
    more_reasoning = sent_reasoning.removeprefix(reasoning)
    if not record.carry.open_reasoning:
        if more_reasoning.strip():
            return None
        more_reasoning = ""
    return Message("assistant", (sent_text.removeprefix(text),), more_reasoning or None, origin=sent.origin)
