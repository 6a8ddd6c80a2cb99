"""Model profiles: the few facts about a model that its template and configuration do not give."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct, structs

from turnbridge.chat import MM_TOKEN_TYPES, Modality
from turnbridge.errors import StartupError
from turnbridge.render.model_files import ModelFiles, config_value, mistral_template, read_template, read_text
from turnbridge.render.rewrites import Rewrites
from turnbridge.render.vocab import Vocab

SHIPPED = Path(__file__).parent / "profiles"
ENCODERS: dict[Modality, str] = {"image": "vision_config", "video": "vision_config", "audio": "audio_config"}


class Condition(Struct, frozen=True, forbid_unknown_fields=True):
    """Holds when all that it names is true of a checkpoint."""

    model_types: list[str] = []
    template_has: list[str] = []
    tokenizer_has: list[str] = []

    def holds(self, model_type: str | None, template: str, added_tokens: Collection[str]) -> bool:
        return (
            (not self.model_types or model_type in self.model_types)
            and all(text in template for text in self.template_has)
            and all(token in added_tokens for token in self.tokenizer_has)
        )


class MediaTokens(Struct, frozen=True, forbid_unknown_fields=True):
    token: str
    """The token that stands for one item in the rendered template."""
    before: list[str] = []
    after: list[str] = []
    """Tokens on either side that vLLM replaces along with it."""
    embeds: str | None = None
    """The token that takes the embeddings in the expanded prompt, if it is another."""
    text: str | None = None
    """The plain text that the template prints and vLLM looks for, if the placeholder is no token of its own."""

    @property
    def replaced(self) -> list[str]:
        return [*self.before, self.token, *self.after]


class Padding(Struct, frozen=True, forbid_unknown_fields=True):
    text: str
    """What vLLM puts on both sides of each item."""
    merges: list[tuple[str, str]] = []
    """The neighbouring tokens that it then joins into one, in this order, wherever they stand in the prompt."""


class CallSyntax(Struct, frozen=True, forbid_unknown_fields=True):
    """How the model writes tool calls, for forcing one. `{name}` stands for the tool's name."""

    begin: str
    end: str = ""
    arguments: str = "json"
    """`json`, or one of xgrammar's styles of JSON schema, such as `qwen_xml`."""
    before: str = ""
    between: str | None = None
    """None if a reply holds one call at most."""
    after: str = ""
    answer: str = ""
    """What opens an answer that is not a call."""
    reasoning: tuple[str, str] | None = None
    """What opens and closes reasoning before the calls, if the response template gives patterns for that."""


class Profile(Struct, frozen=True, forbid_unknown_fields=True):
    when: list[Condition] = []
    """A shipped profile applies if any of these holds."""
    extends: list[str] = []
    chat_template: str | None = None
    """A file's path, from the profile's folder."""
    stop_tokens: list[str] = []
    history_close: str | None = None
    """The token that closes a reply in history, if the model does not stop on it."""
    media: dict[Modality, MediaTokens] = {}
    padding: Padding | None = None
    no_media: str | None = None
    """Why the model's media is refused, whatever its config names."""
    response_template: dict[str, Any] = {}
    call_openers: list[str] = []
    stray_call: str | None = None
    """A pattern for the remains of a call that lost its opening tag."""
    call_separator: str | None = None
    """A pattern for what stands between two calls inside one pair of tags."""
    call_syntax: CallSyntax | None = None

    def over(self, base: "Profile") -> "Profile":
        """Tables of media and of response fields merge by key. Any other value that is set replaces the base's."""
        merged = {key: value for key, value in structs.asdict(self).items() if value}
        merged["media"] = self.media if self.no_media else base.media | self.media
        if fields := base.response_template.get("fields", {}) | self.response_template.get("fields", {}):
            merged["response_template"] = base.response_template | self.response_template | {"fields": fields}
        return structs.replace(base, **merged)


class Choice(Struct, frozen=True):
    names: tuple[str, ...]
    profile: Profile
    chat_template: str


def shipped_profiles() -> dict[str, Profile]:
    return {path.stem: _read(path) for path in sorted(SHIPPED.glob("*.toml"))}


def choose_profile(
    files: ModelFiles, added_tokens: dict[str, int], own_path: Path | None, template_path: Path | None
) -> Choice:
    """Layer the checkpoint's config, the shipped profiles that fit, its response template, and the user's profile."""
    shipped = shipped_profiles()
    own = _read(own_path) if own_path else Profile()
    if unknown := [name for name in own.extends if name not in shipped]:
        raise StartupError(f"{own_path} extends {unknown[0]!r}, which is not one of: {', '.join(shipped)}.")

    def fitting(template: str) -> list[str]:
        facts = files.config.get("model_type"), template, added_tokens
        names = [name for name, profile in shipped.items() if any(when.holds(*facts) for when in profile.when)]
        return [name for name in names if name not in own.extends]

    paths = [template_path, own.chat_template, *(shipped[name].chat_template for name in own.extends + fitting(""))]
    path = next(filter(None, paths), None)
    template = read_template(Path(path)) if path else files.chat_template
    if not template and files.tekken:
        template = mistral_template(files.tekken)
    if not template:
        raise StartupError("The checkpoint has no chat template. Give one with --chat-template FILE.")

    names = fitting(template)
    profile = Profile(no_media=files.no_media).over(Profile(media=_configured_media(files.config, added_tokens)))
    for name in names:
        profile = shipped[name].over(profile)
    if files.response_template:
        profile = structs.replace(profile, response_template=files.response_template)
        names.append("the checkpoint's response_template")
    for name in own.extends:
        profile = shipped[name].over(profile)
    names += [*own.extends, own_path.name] if own_path else []
    _check_tokens(own, added_tokens)
    profile = own.over(profile)
    for media in profile.media.values():
        # Until a prompt is sent, a token stands for the text. So no caller's text can pass for a placeholder.
        template = template.replace(media.text, media.token) if media.text else template
    return Choice(tuple(names), profile, template)


def find_rewrites(profile: Profile, media: Collection[MediaTokens], vocab: Vocab) -> Rewrites | None:
    def id_of(text: str) -> int:
        if len(ids := vocab.encode(text)) != 1:
            raise StartupError(f"The profile's padding names {text!r}, which is not one token.")
        return ids[0]

    spellings = {vocab.added[each.token]: tuple(vocab.encode(each.text)) for each in media if each.text}
    if not (media and profile.padding):
        return Rewrites(spellings=spellings) if spellings else None
    merges = tuple((id_of(left), id_of(right), id_of(left + right)) for left, right in profile.padding.merges)
    return Rewrites(id_of(profile.padding.text), merges, spellings)


def has_encoder(config: dict[str, Any], modality: Modality) -> bool:
    """A family can share one tokenizer and leave an encoder out of some sizes."""
    return config.get(ENCODERS[modality], True) is not None


def _configured_media(config: dict[str, Any], added_tokens: dict[str, int]) -> dict[Modality, MediaTokens]:
    spellings = {id: spelling for spelling, id in added_tokens.items()}
    ids = {name: config_value(config, f"{name}_token_id", f"{name}_token_index") for name in MM_TOKEN_TYPES}
    return {name: MediaTokens(spellings[id]) for name, id in ids.items() if id in spellings}


def _check_tokens(profile: Profile, added_tokens: Collection[str]) -> None:
    named = [*profile.stop_tokens, *profile.call_openers, profile.history_close]
    named += [token for media in profile.media.values() for token in (*media.replaced, media.embeds)]
    for token in named:
        if token is not None and token not in added_tokens:
            raise StartupError(f"The profile names {token!r}, which is not one of the tokenizer's added tokens.")


def _read(path: Path) -> Profile:
    try:
        profile = msgspec.toml.decode(read_text(path, "profile"), type=Profile)
    except msgspec.DecodeError as error:
        raise StartupError(f"{path} is not a valid profile: {error}") from error
    if not isinstance(profile.response_template.get("fields", {}), dict):
        raise StartupError(f"{path} is not a valid profile: response_template.fields must be a table.")
    return structs.replace(profile, chat_template=profile.chat_template and str(path.parent / profile.chat_template))
