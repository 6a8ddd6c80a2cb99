"""Render a tail: the new messages of a turn, as tokens with one placeholder for each media item.

Text or media that the template would skip or move is refused, with an error that points at it.
"""

import re
from bisect import bisect_left
from collections.abc import Collection, Iterable, Sequence
from itertools import pairwise

import regex
from msgspec import Struct

from turnbridge.chat import Attachment, Call, Message, Modality, Role, Setup
from turnbridge.errors import InvalidRequest, UnsupportedContent
from turnbridge.render.profile import MediaTokens
from turnbridge.render.prompt.abilities import Abilities
from turnbridge.render.prompt.escape import Escaper
from turnbridge.render.prompt.stand_in import Context, StandInHistory
from turnbridge.render.prompt.template import LABEL, MessageDict, TemplateFailure
from turnbridge.render.rewrites import Rewrites
from turnbridge.render.types import Placeholder, Previous, Tail
from turnbridge.render.vocab import Span, Vocab, random_marker, spelling_pattern

LABELS = re.compile(rf"{LABEL}([01])(\d{{8}})")
INLINE_REASONING = re.compile("(</?think>)")
OPEN_END = random_marker()
"""Ends the text of a prefill. The tail is what the template prints before it."""
CONTEXT_CHARS = 12
DISTINCT_CHARS = 80
"""A text this long is not in the output by chance."""


class TextPart(Struct, frozen=True):
    """One text of a tail, named by the index of its message and of its part there."""

    message: int
    index: int
    is_reasoning: bool
    """Templates drop old reasoning by design. Any other text must reach the output."""


class ModelMedia(Struct, frozen=True):
    tokens: dict[Modality, MediaTokens]
    shared_embeds: dict[Modality, int]
    """See `Placeholder.shared_embed`."""
    rewrites: Rewrites | None
    refusal: str | None
    """Why a model that takes media is served without."""


class TailWriter:
    def __init__(
        self,
        vocab: Vocab,
        history: StandInHistory,
        abilities: Abilities,
        escapers: dict[Role, Escaper],
        media: ModelMedia,
        open_reasoning: regex.Pattern[str],
        turn_end: str,
    ) -> None:
        self._vocab = vocab
        self._history = history
        self._abilities = abilities
        self._escapers = escapers
        self._media = media
        self._open_reasoning = open_reasoning
        self._turn_end = turn_end
        self._modalities = {"".join(tokens.replaced): modality for modality, tokens in media.tokens.items()}
        self._placeholder = spelling_pattern(self._modalities)

    def write(
        self,
        setup: Setup,
        messages: Sequence[Message],
        previous: Previous | None,
        max_tokens: int,
        *,
        is_open: bool = False,
    ) -> Tail:
        """With `is_open`, the last message holds `OPEN_END`, and the tail stops there."""
        for message in messages:
            self._check_message(message)
        self._vocab.ensure_room([text for message in messages for text in _certain_texts(message)], max_tokens)

        context = self._history.context(setup, messages, previous)
        entries = self._entries(messages, previous)
        if self._abilities.sorts_results:
            _check_result_order(messages, entries, previous.reply.calls if previous else ())
        locator = TextLocator(entries, self._abilities.verbatim_roles)
        try:
            text = self._history.text(context, entries)
            self._vocab.ensure_room([text], max_tokens)
            located = locator.find(text) or locator.locate(self._history.text(context, locator.entries), text)
        except TemplateFailure as failure:
            culprit = messages[self._first_failing(context, entries)]
            raise InvalidRequest(
                f"The model's chat template refuses this {culprit.role} message: {failure}", culprit.origin or None
            ) from failure
        if is_open and OPEN_END not in text:
            raise UnsupportedContent("The model's chat template would drop this prefill.", messages[-1].origin or None)
        _check_nothing_skipped(messages, locator.parts, located)
        self._check_results_stay_text(messages, located, text)
        slots = self._find_placeholders(messages, text)
        _check_part_order(messages, located, slots)

        bodies, reply_start = [span for _, span in located], max((end for _, (_, end) in located), default=0)
        if is_open:
            text = text[: text.rindex(OPEN_END)]
            reply_start = min(len(text), *(span[0] for part, span in located if part.message == len(messages) - 1))
            bodies = [(start, min(end, len(text))) for start, end in bodies]
        prefill = [(reply_start, len(text))] if is_open and reply_start < len(text) else []
        ids, spans = self._encode(text, [*slots, *(span for span in bodies if span[0] < span[1]), *prefill], previous)
        num_prefilled = len(ids) - spans.pop()[0] if prefill else 0
        opening = text[:reply_start] if is_open else text[reply_start:]
        attachments = (attachment for message in messages for attachment in message.attachments)
        return Tail(
            token_ids=ids,
            content=_merged(spans),
            placeholders=[self._placed(item, span, ids) for item, span in zip(attachments, spans, strict=False)],
            carry=self._history.carry(messages, previous, any(part.is_reasoning for part, _ in located)),
            in_reasoning=bool(self._open_reasoning.search(opening.rpartition(self._turn_end)[2])),
            num_prefilled=num_prefilled,
            rewrites=self._media.rewrites,
        )

    def extend(self, more: Message, previous: Previous, max_tokens: int) -> Tail:
        """Goes on inside a reply that was cut, after adding `more` to its reasoning and text."""
        carry, escape = previous.carry, self._escapers["assistant"].text
        closing = self._history.reasoning_close if more.text and carry.open_reasoning else ""
        reasoning, content = escape(more.reasoning or ""), escape(more.text)
        text = reasoning + closing + content
        self._vocab.ensure_room([text], max_tokens)
        bodies = [(0, len(reasoning)), (len(text) - len(content), len(text))]
        ids, spans = self._encode(text, [span for span in bodies if span[0] < span[1]], previous)
        return Tail(
            ids, _merged(spans), [], carry, carry.began_in_reasoning, carry.num_open + len(ids), self._media.rewrites
        )

    def _check_message(self, message: Message) -> None:
        role, able, origin = message.role, self._abilities, message.origin or None
        if role not in able.roles:
            raise UnsupportedContent(f"The model's chat template cannot render {role} messages.", origin)
        if able.max_calls is not None and len(message.calls) > able.max_calls:
            what = "more than one tool call" if able.max_calls else "tool calls"
            raise UnsupportedContent(f"The model's chat template cannot render {what} in a message.", origin)
        for item in message.attachments:
            if item.modality not in self._media.tokens:
                refusal = self._media.refusal or f"The model takes no {item.modality} input."
                raise UnsupportedContent(refusal, item.origin or origin)
            if (role, item.modality) not in able.media:
                raise UnsupportedContent(
                    f"The model's chat template cannot render {item.modality} parts in {role} messages.",
                    item.origin or origin,
                )

    def _entries(self, messages: Sequence[Message], previous: Previous | None) -> list[MessageDict]:
        entries = self._abilities.format.entries(messages, previous.reply.calls if previous else ())
        try:
            return [self._escapers[entry["role"]].value(entry) for entry in entries]
        except RecursionError as error:
            raise InvalidRequest("A tool call's arguments are nested too deeply.", "messages") from error

    def _first_failing(self, context: Context, entries: list[MessageDict]) -> int:
        def fails(last: int) -> bool:
            try:
                self._history.text(context, entries[: last + 1])
            except TemplateFailure:
                return True
            return False

        # Many templates refuse any conversation that is only a system prompt, so do not try that one.
        first = int(len(entries) > 1 and context.previous is None and entries[0]["role"] == "system")
        return bisect_left(range(len(entries) - 1), True, lo=first, key=fails)

    def _check_results_stay_text(
        self, messages: Sequence[Message], located: list[tuple[TextPart, Span]], text: str
    ) -> None:
        """Results were escaped, so markup inside one means that the template edited its text."""
        for part, span in located:
            message = messages[part.message]
            if message.role == "tool" and (markup := self._escapers["tool"].whole.search(text, *span)):
                raise UnsupportedContent(
                    f"The model's chat template would turn this result's text into {markup[0]}.",
                    _part_origin(message, part.index),
                )

    def _find_placeholders(self, messages: Sequence[Message], text: str) -> list[Span]:
        matches = list(self._placeholder.finditer(text)) if self._modalities else []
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
        # Encode after the stop token, since a tokenizer may add a space at the start of a text, or drop one there.
        shift = len(self._turn_end)
        ids, spans = self._vocab.encode_spans(self._turn_end + text, [(a + shift, b + shift) for a, b in spans])
        return ids[1:], [(max(start - 1, 0), end - 1) for start, end in spans]

    def _placed(self, item: Attachment, span: Span, ids: list[int]) -> Placeholder:
        start, end = span
        if ids[start:end] != [self._vocab.added[token] for token in self._media.tokens[item.modality].replaced]:
            raise UnsupportedContent(f"This {item.modality}'s placeholder did not become its tokens.", item.origin)
        return Placeholder(item, start, end - start, self._media.shared_embeds.get(item.modality))


def _certain_texts(message: Message) -> list[str]:
    """The least that a template prints of a message: it may trim a text, and drop inline reasoning."""
    texts = [part for part in message.parts if isinstance(part, str)]
    return [(text.rpartition("</think>")[2] if message.role == "assistant" else text).strip() for text in texts]


def _check_result_order(messages: Sequence[Message], entries: list[MessageDict], calls: Sequence[Call]) -> None:
    """Placeholders look alike, so a template that sorts results would hand each the wrong item unnoticed."""

    def numbered(calls: Sequence[Call]) -> dict[str, int]:
        return {call.id: at for at, call in reversed([*enumerate(calls)])}

    numbers, places = numbered(calls), list[int]()
    for message, entry in zip(messages, entries, strict=True):
        if message.role == "assistant":
            numbers, places = numbered(message.calls), []
        elif message.role == "tool" and any(message.attachments):
            places.append(numbers.get(entry["tool_call_id"], -1))
            if len(places) > 1 and not 0 <= places[-2] < places[-1]:
                raise UnsupportedContent(
                    "The model's chat template would move this result's media: send results in the calls' order.",
                    message.origin or None,
                )


def _check_nothing_skipped(
    messages: Sequence[Message], sent: list[TextPart], found: list[tuple[TextPart, Span]]
) -> None:
    printed = {part for part, _ in found}
    for part in sent:
        if not part.is_reasoning and part not in printed:
            message = messages[part.message]
            beside = " beside tool calls" if message.calls else " at this place in the conversation"
            raise UnsupportedContent(
                f"The model's chat template would skip the text of this {message.role} message{beside}.",
                _part_origin(message, part.index),
            )


def _check_part_order(messages: Sequence[Message], located: list[tuple[TextPart, Span]], slots: list[Span]) -> None:
    if not slots:
        return
    texts = {(part.message, part.index): span for part, span in located if not part.is_reasoning}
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
                    part.origin if isinstance(part, Attachment) else _part_origin(message, number),
                )


def _merged(spans: Iterable[Span]) -> list[Span]:
    merged: list[Span] = []
    for start, end in sorted(spans):
        if merged and start <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(end, merged[-1][1]))
        elif start < end:
            merged.append((start, end))
    return merged


class TextLocator:
    """Finds each message's text in the rendered tail, by rendering it again with labels around each text.

    Tokens come from the first render only, so they stay exact even if the labels change what the template does.
    """

    def __init__(self, entries: Sequence[MessageDict], verbatim_roles: Collection[Role]) -> None:
        self.parts: list[TextPart] = []
        self._texts: list[str] = []
        self._verbatim_roles = verbatim_roles
        self.entries = [self._entry(index, entry) for index, entry in enumerate(entries)]

    def find(self, text: str) -> list[tuple[TextPart, Span]] | None:
        """The same as `locate` with no second render, in the common case of one long text printed as it came."""
        if len(self._texts) != 1 or len(wanted := self._texts[0]) < DISTINCT_CHARS:
            return None
        at = text.find(wanted)
        return [(self.parts[0], (at, at + len(wanted)))] if 0 <= at == text.rfind(wanted) else None

    def locate(self, labelled_text: str, text: str) -> list[tuple[TextPart, Span]]:
        """Each part that the template printed, in its order, with its place in `text`."""
        bare, *rest = LABELS.split(labelled_text)
        pieces, size = [bare], len(bare)
        starts: dict[str, int] = {}
        found = []
        for closes, number, piece in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
            if closes == "0":
                starts[number] = size
            else:
                found.append((self.parts[int(number)], (starts.get(number, size), size)))
            pieces.append(piece)
            size += len(piece)
        bare = "".join(pieces)
        return found if bare == text else _search(found, bare, text)

    def _entry(self, index: int, entry: MessageDict) -> MessageDict:
        role, content = entry["role"], entry["content"]
        entry = dict(entry)
        if reasoning := entry.get("reasoning_content"):
            entry["reasoning_content"] = self._label(reasoning, TextPart(index, 0, True), verbatim=False)
        if isinstance(content, str):
            entry["content"] = self._text(content, role, index, 0)
        else:
            entry["content"] = [
                part | {"text": self._text(part["text"], role, index, number)} if "text" in part else part
                for number, part in enumerate(content)
            ]
        return entry

    def _text(self, text: str, role: Role, index: int, number: int) -> str:
        if role != "assistant" or "</think>" not in text:
            return self._label(text, TextPart(index, number, False), verbatim=role in self._verbatim_roles)
        pieces = INLINE_REASONING.split(text)  # templates split here, which would separate a pair of labels
        for at in range(0, len(pieces), 2):
            pieces[at] = self._label(pieces[at], TextPart(index, number, at < len(pieces) - 1), verbatim=False)
        return "".join(pieces)

    def _label(self, text: str, part: TextPart, *, verbatim: bool) -> str:
        core = text.strip()
        if not core:
            return text
        start = 0 if verbatim else len(text) - len(text.lstrip())
        end = len(text) if verbatim else start + len(core)
        number = f"{len(self.parts):08}"
        self.parts.append(part)
        self._texts.append(text[start:end])
        return f"{text[:start]}{LABEL}0{number}{text[start:end]}{LABEL}1{number}{text[end:]}"


def _search(found: list[tuple[TextPart, Span]], bare: str, text: str) -> list[tuple[TextPart, Span]]:
    """The labels changed the output, so search for each text, if possible with the characters that came before it."""
    moved, cursor = [], 0
    for part, (start, end) in found:
        wanted = bare[start:end].strip()
        before = bare[max(0, start - CONTEXT_CHARS) : start]
        at = text.find(before + wanted, max(0, cursor - len(before)))
        at = at + len(before) if at >= 0 else text.find(wanted, cursor)
        span = (at, at + len(wanted)) if at >= 0 else (cursor, cursor)
        moved.append((part, span))
        cursor = span[1]
    return moved


def _part_origin(message: Message, number: int) -> str | None:
    if message.origin and len(message.parts) > 1:
        return f"{message.origin}.content[{number}]"
    return message.origin or None
