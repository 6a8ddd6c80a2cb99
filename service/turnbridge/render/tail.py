"""Messages to a tail of logical tokens. What the template would skip or move is refused by name."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from itertools import pairwise

from msgspec import Struct

from turnbridge.chat import Attachment, Call, Message, Modality, Setup
from turnbridge.errors import InvalidRequest, UnsupportedContent
from turnbridge.render.bodies import Body, Labelled, part_origin
from turnbridge.render.bridge import Bridge, Frame
from turnbridge.render.probe import Abilities
from turnbridge.render.profile import MediaTokens
from turnbridge.render.replies import ReplyFormat
from turnbridge.render.shield import Shield, spelling_pattern
from turnbridge.render.template import Entry, TemplateFailure
from turnbridge.render.types import Placeholder, Previous, Tail
from turnbridge.render.vocab import Span, Vocab


class Shields(Struct, frozen=True):
    text: Shield
    results: Shield
    """Tool results come from the outside world, so they cannot spell the template's other markup either."""


class TailWriter:
    def __init__(
        self,
        vocab: Vocab,
        bridge: Bridge,
        abilities: Abilities,
        shields: Shields,
        media: dict[Modality, MediaTokens],
        replies: ReplyFormat,
        turn_end: str,
    ) -> None:
        self._vocab = vocab
        self._bridge = bridge
        self._abilities = abilities
        self._shields = shields
        self._media = media
        self._replies = replies
        self._turn_end = turn_end
        self._modalities = {"".join(tokens.replaced): modality for modality, tokens in media.items()}
        self._placeholder = spelling_pattern(self._modalities)

    def write(self, setup: Setup, messages: Sequence[Message], previous: Previous | None, max_tokens: int) -> Tail:
        for message in messages:
            self._check_message(message)
        self._vocab.ensure_room([text for message in messages for text in _certain_texts(message)], max_tokens)

        frame = self._bridge.frame(setup, messages, previous)
        entries = self._entries(messages, previous)
        if self._abilities.sorts_results:
            _check_result_order(messages, entries, previous.reply.calls if previous else ())
        labelled = Labelled(entries, self._abilities.verbatim_roles)
        try:
            text = self._bridge.text(frame, entries)
            self._vocab.ensure_room([text], max_tokens)
            bodies = labelled.find(text) or labelled.locate(self._bridge.text(frame, labelled.entries), text)
        except TemplateFailure as failure:
            culprit = messages[self._first_failing(frame, entries)]
            raise InvalidRequest(
                f"The model's chat template refuses this {culprit.role} message: {failure}", culprit.origin or None
            ) from failure
        _check_nothing_skipped(messages, labelled.bodies, bodies)
        slots = self._find_placeholders(messages, text)
        _check_part_order(messages, bodies, slots)

        ids, spans = self._encode(text, [*slots, *(span for _, span in bodies if span[0] < span[1])], previous)
        attachments = (attachment for message in messages for attachment in message.attachments)
        prompt_start = max((end for _, (_, end) in bodies), default=0)
        return Tail(
            token_ids=ids,
            content=_merged(spans),
            placeholders=[self._placed(item, span, ids) for item, span in zip(attachments, spans, strict=False)],
            carry=self._bridge.carry(messages, previous, any(body.is_reasoning for body, _ in bodies)),
            in_reasoning=self._replies.opens_reasoning(text[prompt_start:].rpartition(self._turn_end)[2]),
        )

    def _check_message(self, message: Message) -> None:
        role, able, origin = message.role, self._abilities, message.origin or None
        if role not in able.roles:
            raise UnsupportedContent(f"The model's chat template cannot render {role} messages.", origin)
        if able.max_calls is not None and len(message.calls) > able.max_calls:
            what = "more than one tool call" if able.max_calls else "tool calls"
            raise UnsupportedContent(f"The model's chat template cannot render {what} in a message.", origin)
        for item in message.attachments:
            if item.modality not in self._media:
                raise UnsupportedContent(f"The model takes no {item.modality} input.", item.origin or origin)
            if (role, item.modality) not in able.media:
                raise UnsupportedContent(
                    f"The model's chat template cannot render {item.modality} parts in {role} messages.",
                    item.origin or origin,
                )

    def _entries(self, messages: Sequence[Message], previous: Previous | None) -> list[Entry]:
        entries = self._abilities.form.entries(messages, previous.reply.calls if previous else ())
        try:
            return [(self._shields.results if e["role"] == "tool" else self._shields.text).value(e) for e in entries]
        except RecursionError as error:
            raise InvalidRequest("A tool call's arguments are nested too deeply.", "messages") from error

    def _first_failing(self, frame: Frame, entries: list[Entry]) -> int:
        def fails(last: int) -> bool:
            try:
                self._bridge.text(frame, entries[: last + 1])
            except TemplateFailure:
                return True
            return False

        # A system prompt alone fails in many templates, through no fault of its own.
        first = int(len(entries) > 1 and frame.previous is None and entries[0]["role"] == "system")
        return bisect_left(range(len(entries) - 1), True, lo=first, key=fails)

    def _find_placeholders(self, messages: Sequence[Message], text: str) -> list[Span]:
        matches = list(self._placeholder.finditer(text)) if self._media else []
        attachments = [attachment for message in messages for attachment in message.attachments]
        for at, item in enumerate(attachments):
            if at == len(matches) or self._modalities[matches[at][0]] != item.modality:
                raise UnsupportedContent(
                    f"The model's chat template would skip or move this {item.modality}.", item.origin or None
                )
        if len(matches) > len(attachments):
            raise InvalidRequest("The model's chat template printed a placeholder that has no media.", "messages")
        return [match.span() for match in matches]

    def _encode(self, text: str, spans: list[Span], previous: Previous | None) -> tuple[list[int], list[Span]]:
        if previous is None:
            return self._vocab.encode_spans(text, spans)
        # Tokens can depend on position: a prefix space at the start, or whitespace that a stop token swallows.
        shift = len(self._turn_end)
        ids, spans = self._vocab.encode_spans(self._turn_end + text, [(a + shift, b + shift) for a, b in spans])
        return ids[1:], [(max(start - 1, 0), end - 1) for start, end in spans]

    def _placed(self, item: Attachment, span: Span, ids: list[int]) -> Placeholder:
        start, end = span
        if ids[start:end] != [self._vocab.added[token] for token in self._media[item.modality].replaced]:
            raise UnsupportedContent(f"This {item.modality}'s placeholder did not become its tokens.", item.origin)
        return Placeholder(item, start, end - start)


def _certain_texts(message: Message) -> list[str]:
    """What any template prints of a message. It may trim a text, and drop inline reasoning."""
    texts = [part for part in message.parts if isinstance(part, str)]
    return [(text.rpartition("</think>")[2] if message.role == "assistant" else text).strip() for text in texts]


def _check_result_order(messages: Sequence[Message], entries: list[Entry], calls: Sequence[Call]) -> None:
    """Placeholders look alike, so a template that sorts results would hand each the wrong item unnoticed."""
    places: list[int] = []
    for message, entry in zip(messages, entries, strict=True):
        if message.role == "assistant":
            calls, places = message.calls, []
        elif message.role == "tool" and any(message.attachments):
            places.append(next((at for at, call in enumerate(calls) if call.id == entry["tool_call_id"]), -1))
            if len(places) > 1 and not 0 <= places[-2] < places[-1]:
                raise UnsupportedContent(
                    "The model's chat template would move this result's media: send results in the calls' order.",
                    message.origin or None,
                )


def _check_nothing_skipped(messages: Sequence[Message], sent: list[Body], found: list[tuple[Body, Span]]) -> None:
    printed = {body for body, _ in found}
    for body in sent:
        if not body.is_reasoning and body not in printed:
            message = messages[body.message]
            beside = " beside tool calls" if message.calls else " at this place in the conversation"
            raise UnsupportedContent(
                f"The model's chat template would skip the text of this {message.role} message{beside}.",
                part_origin(message, body.part),
            )


def _check_part_order(messages: Sequence[Message], bodies: list[tuple[Body, Span]], slots: list[Span]) -> None:
    if not slots:
        return
    texts = {(body.message, body.part): span for body, span in bodies if not body.is_reasoning}
    next_slot = iter(slots)
    for index, message in enumerate(messages):
        spans = [
            next(next_slot) if isinstance(part, Attachment) else texts.get((index, number))
            for number, part in enumerate(message.parts)
        ]
        placed = [(span, number) for number, span in enumerate(spans) if span and span[0] < span[1]]
        for (earlier, _), (later, number) in pairwise(placed):
            if later < earlier:
                part = message.parts[number]
                raise UnsupportedContent(
                    "The model's chat template would move this part ahead of the one before it.",
                    part.origin if isinstance(part, Attachment) else part_origin(message, number),
                )


def _merged(spans: Iterable[Span]) -> list[Span]:
    merged: list[Span] = []
    for start, end in sorted(spans):
        if merged and start <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(end, merged[-1][1]))
        elif start < end:
            merged.append((start, end))
    return merged
