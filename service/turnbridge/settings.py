"""Every setting, once. Flags override `TURNBRIDGE_*` variables, which override the TOML file."""

import ipaddress
import re
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    ByteSize,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_settings import BaseSettings, EnvSettingsSource, NoDecode, SettingsConfigDict, SettingsError

from turnbridge.errors import StartupError


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _size(default: str, description: str) -> Any:
    return Field(default, description=description)


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="TURNBRIDGE_",
        env_ignore_empty=True,
        frozen=True,
        str_strip_whitespace=True,
        hide_input_in_errors=True,
    )

    model: str = Field(description="A Hub name or a folder.")
    revision: str | None = Field(None, description="The model's branch, tag or commit on the Hub.")
    tokenizer: str | None = Field(None, description="A Hub name or a folder to take the tokenizer and template from.")
    tokenizer_revision: str | None = Field(None, description="The tokenizer's own revision, if it is not the model's.")
    profile: Path | None = Field(None, description="A model profile, laid over the built-in ones.")
    chat_template: Path | None = Field(None, description="A Jinja chat template to use in place of the model's.")
    trust_remote_code: bool = Field(
        False, description="Run the checkpoint's own Python code, here and in a child vLLM."
    )

    host: str = Field("127.0.0.1", description="The address to listen on.")
    port: int = Field(8400, ge=0, le=65535, description="The port to listen on.")
    public_url: str | None = Field(
        None, pattern=r"^https?://\S+$", description="The URL that callers use, when a proxy stands in front."
    )
    replica: str = Field(
        "r0", pattern=r"^[A-Za-z0-9][A-Za-z0-9-]{0,62}$", description="This process's name. Rollout ids start with it."
    )
    api_key: str | None = Field(None, min_length=1, repr=False, description="The operator's key.")
    allow_no_api_key: bool = Field(False, description="Listen beyond loopback without a key.")

    engine_url: Annotated[list[str], NoDecode] = Field(
        [],
        description="A running vLLM, as http://HOST:PORT or unix:PATH. Repeatable. Without it, vLLM is started.",
    )
    engine_api_key: str | None = Field(None, min_length=1, repr=False, description="The engine's own key.")
    engine_command: str | None = Field(None, description="The vllm program to start as the child.")
    engine_args: list[str] = Field([], description="More flags for the child. On the command line they follow --.")
    engine_port: int | None = Field(
        None, ge=1, le=65535, description="Put the child on this TCP port, with vLLM's weight-update routes."
    )
    engine_host: str = Field("127.0.0.1", description="The address for engine_port. Those routes take no key.")
    engine_ranks: PositiveInt | None = Field(
        None, description="The engine's data-parallel size. By default it is read from the engine's metrics."
    )
    logprobs_mode: Literal["processed_logprobs", "raw_logprobs"] = Field(
        "processed_logprobs", description="raw_logprobs accepts logprobs that ignore temperature and truncation."
    )
    wait_for_policy: bool = Field(False, description="Take no turns until a weight version has been named.")
    update_timeout: PositiveFloat = Field(1800, description="Seconds that an engine gets to load new weights.")
    pause_timeout: NonNegativeFloat = Field(600, description="Seconds that a turn waits for a paused or stale engine.")
    engine_retry_timeout: NonNegativeFloat = Field(
        10, description="Seconds that a turn waits for an engine that cannot be reached."
    )
    turn_timeout: PositiveFloat = Field(
        7200, description="Seconds that the engine gets for one reply, pauses included."
    )

    data_dir: Path = Field(Path("turnbridge-data"), description="The folder that holds the rollouts.")
    fsync: bool = Field(False, description="Flush each turn to the disk before answering, to survive a power cut.")
    idle_ttl: PositiveFloat | None = Field(None, description="Delete a rollout after this many seconds unchanged.")
    min_free_bytes: ByteSize = _size("256MiB", "Refuse turns below this much free disk, and rollouts below twice it.")
    max_rollout_bytes: ByteSize = _size("4GiB", "The most that one rollout may store, with its media.")
    max_rollout_messages: PositiveInt = Field(
        250_000, description="The most messages that one rollout may store, over all its branches."
    )
    cache_bytes: ByteSize = _size("256MiB", "Memory for the token histories of recent rollouts.")

    max_body_bytes: ByteSize = _size("256MiB", "The largest request body, after decompression.")
    max_text_bytes: ByteSize = _size("16MiB", "The most bytes in a request body beside its media.")
    max_json_depth: int = Field(128, ge=8, le=200, description="The deepest nesting in a request's JSON.")
    max_json_values: PositiveInt = Field(
        1_000_000, description="The most commas and opening brackets in a request. Five for each outside strings."
    )
    max_messages: PositiveInt = Field(10_000, description="The most messages in a request.")
    max_media: PositiveInt = Field(1_000, description="The most media items in a request or on a branch.")
    max_media_bytes: ByteSize = _size("64MiB", "The largest media file.")
    max_image_pixels: PositiveInt = Field(64_000_000, description="The most pixels in an image.")
    max_requests: PositiveInt = Field(8192, description="The most requests in flight.")
    max_bytes_in_flight: ByteSize = _size("2GiB", "The most request body bytes in flight.")
    max_engine_bytes: ByteSize = _size("128MiB", "Memory for engine requests and answers, until they are passed on.")
    body_timeout: PositiveFloat = Field(120, description="Seconds that a request's body may take to arrive.")
    send_timeout: PositiveFloat = Field(60, description="Seconds that a caller may leave its reply unread.")

    keepalive_interval: PositiveFloat = Field(10, description="Seconds between keep-alives on a silent stream.")
    drain_timeout: NonNegativeFloat = Field(600, description="Seconds that admitted turns get to finish on SIGTERM.")
    log_level: Literal["debug", "info", "warning", "error"] = Field("info", description="The least level to log.")

    @field_validator("engine_url", mode="before")
    @classmethod
    def _split_urls(cls, given: Any) -> Any:
        """A variable lists them with commas."""
        texts = [given] if isinstance(given, str) else given or []
        if not (isinstance(texts, list | tuple) and all(isinstance(text, str) for text in texts)):
            return given
        return list(
            dict.fromkeys(url.rstrip("/") for text in texts for url in re.split(r"\s*,\s*", text.strip()) if url)
        )

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if not (self.api_key or self.allow_no_api_key or is_loopback(self.host)):
            raise ValueError(f"listening on {self.host} needs --api-key, or --allow-no-api-key to go without")
        if not all(url.startswith(("http://", "https://", "unix:")) for url in self.engine_url):
            raise ValueError("engine_url must start with http://, https:// or unix:")
        if self.engine_url and (self.engine_args or self.engine_port):
            raise ValueError("vLLM flags and --engine-port are for a child engine, so they cannot go with --engine-url")
        return self


def load_settings(flags: dict[str, Any], config: Path | None = None) -> Settings:
    try:
        from_file = tomllib.loads(config.read_text(encoding="utf-8-sig")) if config else {}
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot read {config}: {error}") from error
    try:
        return Settings(**from_file | EnvSettingsSource(Settings)() | flags)
    except SettingsError as error:
        raise StartupError(str(error)) from error
    except ValidationError as error:
        problems = (": ".join([*map(str, problem["loc"]), problem["msg"]]) for problem in error.errors())
        raise StartupError(f"bad settings: {'; '.join(problems)}") from error
