"""The one entry point for rendering prompts and parsing replies, for every model."""

import codecs
import hashlib
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Any, Self

from msgspec import structs

from turnbridge.chat import MM_TOKEN_TYPES, Message, Setup
from turnbridge.errors import StartupError, UnsupportedContent
from turnbridge.render.model_files import ModelFiles, load_model_files
from turnbridge.render.profile import choose_profile, find_rewrites, has_encoder
from turnbridge.render.prompt.abilities import ROLES, check_setup, find_reasoning_close, find_turn_end, probe
from turnbridge.render.prompt.escape import Escaper
from turnbridge.render.prompt.stand_in import StandInHistory
from turnbridge.render.prompt.tail import OPEN_END, ModelMedia, TailWriter
from turnbridge.render.prompt.template import ANSWER, CALLING, RESULT, TOOL, USER, Template
from turnbridge.render.reply.grammar import CallGrammar
from turnbridge.render.reply.parser import ReplyParser
from turnbridge.render.reply.syntax import ReplySyntax
from turnbridge.render.types import Previous, Tail
from turnbridge.render.vocab import Vocab, is_markup
from turnbridge.wire.sampling import StructuredOutputs

__all__ = ["Renderer", "ReplyParser"]


class Renderer:
    """Immutable once made, so threads can share it."""

    @classmethod
    def load(
        cls,
        model: str,
        *,
        profile: Path | None = None,
        chat_template: Path | None = None,
        trust_remote_code: bool = False,
    ) -> Self:
        """`model` is a Hub name or a folder. Raises StartupError if it cannot be served exactly."""
        return cls(load_model_files(model, trust_remote_code=trust_remote_code), profile, chat_template)

    def __init__(self, files: ModelFiles, profile_path: Path | None, template_path: Path | None) -> None:
        self._vocab = vocab = Vocab(files.tokenizer)
        choice = choose_profile(files, vocab.added, profile_path, template_path)
        profile = choice.profile
        self._template = template = Template(choice.chat_template, files.named_tokens, files.apply_template)
        self._reply_syntax = ReplySyntax(profile, vocab.added)
        self._grammar = CallGrammar(profile.call_syntax, self._reply_syntax, vocab.added, template.source)
        self.profile_names = choice.names
        self.config = files.config
        self.engine_flags = files.engine_flags
        self.is_tekken = files.tekken is not None
        self.chat_template = template.source
        self.vocab_size = vocab.size
        self.call_openers = self._reply_syntax.call_openers
        self.call_closer = self._grammar.closer
        self.parses_calls = self._reply_syntax.parses_calls
        self.parses_reasoning = self._reply_syntax.reasoning is not None
        self.fingerprint = {
            "tokenizer": vocab.fingerprint,
            "template": hashlib.sha256(template.source.encode()).hexdigest(),
        }

        known = {name: tokens for name, tokens in profile.media.items() if vocab.added.keys() >= {*tokens.replaced}}
        media = {name: tokens for name, tokens in known.items() if has_encoder(self.config, name)}
        embeds = {name: tokens.embeds or tokens.token for name, tokens in known.items()}
        self.banned_words = sorted({*embeds.values(), *(tokens.token for tokens in known.values())})
        self.placeholder_ids = frozenset(vocab.added[token] for token in self.banned_words)
        self.mm_token_type_id_map = {vocab.added[embeds[name]]: MM_TOKEN_TYPES[name] for name in reversed(media)}
        self.rewrites = find_rewrites(profile, media.values(), vocab)
        self.no_media = None if media else profile.no_media
        self.abilities = probe(template, {name: "".join(tokens.replaced) for name, tokens in media.items()})
        self.modalities = frozenset(modality for _, modality in self.abilities.media)

        stops = [token for token in profile.stop_tokens if token in vocab.added]
        stops += [token for token, id in vocab.added.items() if id in files.eos_ids]
        turn_end = profile.history_close or find_turn_end(template, self.abilities.format, vocab.added, stops)
        stops = stops if profile.history_close else [turn_end, *stops]
        self.stop_token_ids = list(dict.fromkeys([*(vocab.added[token] for token in stops), *files.eos_ids]))

        control = {*vocab.special, *stops, turn_end, *self.banned_words}
        markup = {token for token in vocab.added if is_markup(token) and token in template.source}
        # Tool results come from the outside world, so they cannot spell the template's other markup either.
        escapers = dict.fromkeys(ROLES, Escaper(control))
        escapers["tool"] = Escaper(control | markup)
        closes = {*stops, turn_end}
        self._history = StandInHistory(template, self.abilities, closes, escapers["assistant"], self._reasoning_close())
        self._self_check()
        ids = {name: vocab.added[embeds[name]] for name in media}
        shared = {name: id for name, id in ids.items() if self.mm_token_type_id_map[id] != MM_TOKEN_TYPES[name]}
        model_media = ModelMedia(media, shared, self.rewrites, self.no_media)
        self._writer = TailWriter(
            vocab, self._history, self.abilities, escapers, model_media, self._reply_syntax.open_reasoning, turn_end
        )

    def encode(self, text: str) -> list[int]:
        """Added tokens are recognised, and no BOS is added."""
        return self._vocab.encode(text)

    def decode(self, ids: Sequence[int]) -> str:
        return self._vocab.decode(ids)

    def token_bytes(self, ids: Sequence[int]) -> list[bytes]:
        return self._vocab.token_bytes(ids)

    def pieces(self, ids: Sequence[int]) -> list[str]:
        """The text of each token. A character that is split over several goes to the last of them."""
        utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        pieces = self._vocab.token_bytes(ids)
        return [utf8.decode(piece, at == len(pieces)) for at, piece in enumerate(pieces, start=1)]

    def check_setup(self, setup: Setup) -> None:
        check_setup(setup, self._template, self.abilities, self.parses_calls)

    def render(self, setup: Setup, messages: Sequence[Message], previous: Previous | None, *, max_tokens: int) -> Tail:
        """The tokens that follow the parent's last sampled token, up to the end of the generation prompt.

        Text that plainly exceeds `max_tokens` is refused early. The exact count is the caller's to check.
        """
        return self._writer.write(setup, self.in_call_order(messages, previous), previous, max_tokens)

    def render_prefill(
        self, setup: Setup, messages: Sequence[Message], previous: Previous | None, *, max_tokens: int
    ) -> Tail:
        """Like `render`, but the last message is the start of the reply, and the tokens end where its text does."""
        *earlier, last = self.in_call_order(messages, previous)
        in_text = structs.replace(
            last,
            parts=(*last.parts[:-1], last.parts[-1] + OPEN_END)
            if last.parts and isinstance(last.parts[-1], str)
            else (*last.parts, OPEN_END),
        )
        reasoning, text = (last.reasoning, last.text) if last.reasoning else self.split_reasoning(in_text.text)
        if reasoning and not text:  # it ends inside its reasoning
            in_reasoning = structs.replace(last, parts=(), reasoning=reasoning.removesuffix(OPEN_END) + OPEN_END)
            try:
                return self._writer.write(setup, [*earlier, in_reasoning], previous, max_tokens, is_open=True)
            except UnsupportedContent:
                if last.reasoning:  # reasoning in inline tags can still be printed as text
                    raise
        return self._writer.write(setup, [*earlier, in_text], previous, max_tokens, is_open=True)

    def render_continuation(self, more: Message, previous: Previous, *, max_tokens: int) -> Tail:
        """The tokens that add `more`, which may be empty, to a reply that was cut."""
        return self._writer.extend(more, previous, max_tokens)

    def in_call_order(self, messages: Sequence[Message], previous: Previous | None) -> list[Message]:
        """The messages in the order that `render` prints them.

        If the template prints no call ids, only its place says which call a result answers. So each run of results is
        sorted by call, provided that the calls' ids differ and every result in the run names one.
        """
        if len(messages) < 2 or self.abilities.prints_call_ids:
            return list(messages)
        ordered: list[Message] = []
        calls = previous.reply.calls if previous else ()
        for role, group in groupby(messages, lambda message: message.role):
            run = list(group)
            if role == "assistant":
                calls = run[-1].calls
            elif role == "tool":
                places: dict[str | None, int] = {call.id: at for at, call in enumerate(calls) if call.id}
                if len(places) == len(calls) and all(result.call_id in places for result in run):
                    run = sorted(run, key=lambda result: places[result.call_id])
            ordered += run
        return ordered

    def parser(self, setup: Setup, tail: Tail, stops: Sequence[str], *, keeps_stop: bool = False) -> ReplyParser:
        """With `keeps_stop`, the text ends after a stop string, and not before it."""
        return ReplyParser(self._vocab, self._reply_syntax, self.stop_token_ids, setup, tail, stops, keeps_stop)

    def new_call_id(self, seed: str) -> str:
        return self.abilities.format.new_call_id(seed)

    def drops_reasoning(self, setup: Setup, messages: Sequence[Message], previous: Previous | None) -> bool:
        """Whether the template, given the whole history and then `messages`, would leave out reasoning in it."""
        return previous is not None and self._history.drops_reasoning(setup, messages, previous)

    def split_reasoning(self, text: str) -> tuple[str | None, str]:
        return self._reply_syntax.split_reasoning(text)

    def call_grammar(
        self, setup: Setup, names: Sequence[str], *, parallel: bool, tail: Tail | None = None
    ) -> StructuredOutputs:
        """Allow reasoning, and then only calls to `names`."""
        return self._grammar.force(setup.tools, names, parallel=parallel, in_reasoning=self._in_reasoning(setup, tail))

    def answer_grammar(
        self, setup: Setup, schema: dict[str, Any], names: Sequence[str], *, parallel: bool, tail: Tail | None = None
    ) -> StructuredOutputs:
        """Allow reasoning, and then either JSON that fits `schema` or calls to `names`, which may be empty."""
        in_reasoning = self._in_reasoning(setup, tail)
        return self._grammar.answer(setup.tools, schema, names, parallel=parallel, in_reasoning=in_reasoning)

    def _in_reasoning(self, setup: Setup, tail: Tail | None) -> bool:
        """Without the turn's own tail, assume that its prompt ends as a first turn's does."""
        return (tail or self.render(Setup([], setup.template_kwargs), [USER], None, max_tokens=2**31)).in_reasoning

    def _reasoning_close(self) -> str:
        """The text that ends reasoning which a reply left open."""
        region, tags = self._reply_syntax.reasoning, self._grammar.reasoning_tags
        if region is None or region.close is None:
            return ""
        return find_reasoning_close(
            self._template, self.abilities.format, tags[1] if tags else "", region.close.pattern
        )

    def _self_check(self) -> None:
        """Compare bridged tails with whole renders, on a longer history than the one that stands in for it."""
        setup = Setup([TOOL] if self.abilities.prints_tools else [])
        history = [USER, ANSWER, Message("user", ("And then?",)), ANSWER, USER]
        if not self._history.agrees([*history, ANSWER], [USER], setup):
            raise StartupError(
                "The chat template's text for a user message depends on the turns before it in a way that "
                "cannot be bridged exactly. Give another with --chat-template FILE."
            )
        if not self._history.agrees([*history, CALLING], [RESULT], setup):
            self.abilities = structs.replace(self.abilities, roles=self.abilities.roles - {"tool"})
