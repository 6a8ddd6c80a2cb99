"""The user's flags for a child vLLM. Each one that bears on the service is honoured or refused, and never ignored."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml

from turnbridge.errors import StartupError
from turnbridge.settings import Settings

Flags = dict[str, str | None]
"""By full name with dashes. A switch has None."""

SHARED = ("revision", "tokenizer", "tokenizer_revision")
"""The settings that are vLLM's flags too, and that both must agree on."""

_ON_THE_ROLLOUT = "its defaults would not reach a turn. Set {} when you create a rollout"
_NO_TOKENIZER = "turnbridge needs the engine's tokenizer, to compare vocabularies and to ban placeholders"
_NO_HTTP = "turnbridge calls its child over plain HTTP"
_REFUSED = {
    "--host": "turnbridge sets it. Use --engine-host, before the --",
    "--port": "turnbridge sets it. Use --engine-port, before the --",
    "--uds": "turnbridge sets it. Use --engine-port, before the --",
    "--api-key": "turnbridge sets it. Use --engine-api-key, before the --",
    "--model": "give the model as MODEL, before the --",
    "--hf-config-path": "turnbridge reads MODEL's own config.json. Put the config and the weights in one folder",
    "--default-chat-template-kwargs": _ON_THE_ROLLOUT.format("template_kwargs"),
    "--override-generation-config": _ON_THE_ROLLOUT.format("sampling"),
    "--skip-tokenizer-init": _NO_TOKENIZER,
    "--tokens-only": _NO_TOKENIZER,
    "--ssl-certfile": _NO_HTTP,
    "--ssl-keyfile": _NO_HTTP,
    "--headless": _NO_HTTP,
    "--grpc": _NO_HTTP,
}
_ROUTING_SIZES = ("--pipeline-parallel-size", "--prefill-context-parallel-size")
_ROUTING_SWITCHES = ("--no-enable-prefix-caching", "--no-enable-return-routed-experts")
_SHORT = {
    "-pp": "--pipeline-parallel-size",
    "-pcp": "--prefill-context-parallel-size",
    "-dp": "--data-parallel-size",
    "-asc": "--api-server-count",
}
_KNOWN = {
    *(*_REFUSED, *_ROUTING_SWITCHES, *_SHORT.values()),
    *("--revision", "--tokenizer", "--tokenizer-revision", "--code-revision", "--chat-template", "--hf-token"),
    *("--trust-remote-code", "--no-trust-remote-code", "--config", "--enable-lora", "--max-model-len"),
    "--no-enable-prompt-tokens-details",
}


def flag_of(setting: str) -> str:
    return "--" + setting.replace("_", "-")


def _name(argument: str) -> str:
    """vLLM takes `--a_b`, `--a-b=1`, `--a-b.key` and any unambiguous start of a name."""
    name = argument.partition("=")[0].partition(".")[0].replace("_", "-")
    longer = [known for known in _KNOWN if known.startswith(name)]
    return longer[0] if len(longer) == 1 and name.startswith("--") else _SHORT.get(name, name)


def _split(arguments: Sequence[str]) -> Iterator[tuple[str, str | None, list[str]]]:
    """Each flag's name and first value, and the arguments that it was given in."""
    starts = [at for at, text in enumerate(arguments) if not at or (text[:1] == "-" and not text[1:2].isdigit())]
    for start, end in zip(starts, [*starts[1:], len(arguments)], strict=False):
        flag, *values = given = list(arguments[start:end])
        yield _name(flag), next(iter(flag.split("=", 1)[1:] + values), None), given


def read_flags(arguments: Sequence[str]) -> Flags:
    """With those of a `--config` file, over which the command line wins."""
    flags = {name: value for name, value, _ in _split(arguments)}
    return (_read_config(flags["--config"] or "") if "--config" in flags else {}) | flags


def _read_config(path: str) -> Flags:
    try:
        keys: dict[str, Any] = dict(yaml.safe_load(Path(path).read_bytes()) or {})
    except (OSError, yaml.YAMLError, TypeError, ValueError) as error:
        # YAML's own message quotes the line, which may hold a token.
        cause = error.strerror if isinstance(error, OSError) else "it is not a YAML mapping"
        raise StartupError(f"cannot read vLLM's --config {path}: {cause}") from None
    return {
        _name(f"--no-{key}" if value is False else f"--{key}"): None if isinstance(value, bool) else str(value)
        for key, value in keys.items()
        if key != "model"  # MODEL wins over it
    }


def with_engine_flags(settings: Settings) -> Settings:
    """The settings, with what the flags after `--` say about the checkpoint's files."""
    flags = read_flags(settings.engine_args)
    for flag, reason in _REFUSED.items():
        if flag in flags:
            raise StartupError(f"vLLM's {flag} cannot be used: {reason}.")
    found: dict[str, Any] = {name: flags[flag_of(name)] for name in SHARED if flags.get(flag_of(name))}
    if template := flags.get("--chat-template"):
        if "{" in template:
            raise StartupError("turnbridge takes --chat-template as a file, and not as the template's own text.")
        found["chat_template"] = Path(template)
    if "--trust-remote-code" in flags or "--no-trust-remote-code" in flags:
        found["trust_remote_code"] = "--no-trust-remote-code" not in flags
    for name, theirs in found.items():
        if (ours := getattr(settings, name)) and ours != theirs:
            shown = ", and ".join(json.dumps(value, default=str) for value in (ours, theirs))
            raise StartupError(f"{flag_of(name)} is given for both turnbridge and vLLM, and they differ: {shown}.")
    settings = settings.model_copy(update=found)
    if settings.trust_remote_code and flags.get("--code-revision", settings.revision) != settings.revision:
        raise StartupError("vLLM's --code-revision must equal --revision, which is the one whose code turnbridge runs.")
    return settings


def hub_token(arguments: Sequence[str]) -> dict[str, str]:
    """`--hf-token` as a variable. Without a value it means the stored login, which is the default anyway."""
    token = read_flags(arguments).get("--hf-token")
    return {"HF_TOKEN": token} if token else {}


def without_token(arguments: Sequence[str]) -> list[str]:
    """Every user of a machine can read a command line."""
    return [text for name, _, given in _split(arguments) if name != "--hf-token" for text in given]


def routing_obstacle(flags: Flags) -> str | None:
    """The flag, if any, with which vLLM would refuse to start if it had to return routed experts."""
    sizes = (f"{flag} {flags[flag]}" for flag in _ROUTING_SIZES if flags.get(flag, "1") != "1")
    return next(sizes, None) or next((switch for switch in _ROUTING_SWITCHES if switch in flags), None)
