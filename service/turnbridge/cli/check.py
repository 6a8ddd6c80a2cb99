"""`turnbridge check`: how a model will be served, and the report of `engine_check.py` where there is an engine."""

import secrets
import time
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from turnbridge.chat import Attachment, Message, Setup
from turnbridge.cli.serve import prepared
from turnbridge.engine.flags import flag_of
from turnbridge.errors import BridgeError, StartupError
from turnbridge.render.types import Previous, Tail
from turnbridge.settings import Settings, load_settings

if TYPE_CHECKING:
    from turnbridge.render import Renderer

STYLES = {"scaffolding": "cyan", "content": "bold yellow", "sampled": "bold green"}
VERDICTS = {"ok": "green", "skip": "dim", "warn": "yellow", "FAIL": "bold red"}
_FAILED, _NOT_CHECKED = 1, 2
ROOM = 1 << 20
CAMERA = {
    "type": "function",
    "function": {"name": "look", "description": "Take a photo.", "parameters": {"type": "object", "properties": {}}},
}


def _as_in_serve(setting: str) -> Any:
    return typer.Option(flag_of(setting), help=Settings.model_fields[setting].description)


def check(
    ctx: typer.Context,
    model: Annotated[str, typer.Argument(help="A Hub name or a folder.", metavar="MODEL")],
    engine_url: Annotated[str | None, typer.Option(help="A running vLLM to prove the model on.", metavar="URL")] = None,
    start_engine: Annotated[
        bool, typer.Option("--start-engine", help="Start vLLM to prove it on. Flags after -- go to vLLM.")
    ] = False,
    max_gap: Annotated[
        float, typer.Option(min=0, metavar="NATS", help="The most that a rollout's logprobs may differ, on average.")
    ] = 0.25,
    engine_api_key: Annotated[str | None, _as_in_serve("engine_api_key")] = None,
    engine_command: Annotated[str | None, _as_in_serve("engine_command")] = None,
    revision: Annotated[str | None, _as_in_serve("revision")] = None,
    tokenizer: Annotated[str | None, _as_in_serve("tokenizer")] = None,
    tokenizer_revision: Annotated[str | None, _as_in_serve("tokenizer_revision")] = None,
    profile: Annotated[Path | None, _as_in_serve("profile")] = None,
    chat_template: Annotated[Path | None, _as_in_serve("chat_template")] = None,
    trust_remote_code: Annotated[bool | None, _as_in_serve("trust_remote_code")] = None,
) -> None:
    """Show how a model's turns are rendered and parsed. With an engine, prove short rollouts on it too.

    Exits with 1 if the model cannot be served or a check fails, and with 2 if the engine did not become ready.
    """
    from turnbridge.service import load_renderer

    console, engine_args = Console(highlight=False), ctx.meta["engine_args"]
    with TemporaryDirectory(prefix="turnbridge-check-") as folder:
        given = {
            name: value for name, value in ctx.params.items() if name in Settings.model_fields and value is not None
        }
        try:
            settings = prepared(load_settings(given | _private(folder, engine_url, engine_args)))
            if len(settings.engine_url) > 1 or (engine_url and start_engine):
                raise StartupError("Check one engine at a time.")
            renderer = load_renderer(settings)
            facts, example = _facts(renderer), _example(renderer)
        except (StartupError, BridgeError) as error:
            _exit(_FAILED, str(error))
        console.print(facts)
        legend = Text(", ").join(Text(kind, style) for kind, style in STYLES.items())
        console.print(Text.assemble("\nTwo turns, the second bridged onto the first (", legend, "):\n"))
        console.print(example, soft_wrap=True)
        if engine_url or start_engine or engine_command or engine_args:
            _check_engine(console, settings, renderer, max_gap)


def _private(folder: str, engine_url: str | None, engine_args: list[str] | None) -> dict[str, Any]:
    """The check's own service, whatever the variables say of the real one."""
    return {
        **{"host": "127.0.0.1", "port": 0, "public_url": None, "api_key": secrets.token_urlsafe()},
        **{"data_dir": folder, "min_free_bytes": 0, "idle_ttl": None, "wait_for_policy": False},
        **{"engine_url": engine_url or [], "engine_args": engine_args or [], "engine_port": None},
        **{"pause_timeout": 60, "turn_timeout": 600},
    }


def _check_engine(console: Console, settings: Settings, renderer: "Renderer", max_gap: float) -> None:
    import asyncio

    from turnbridge.cli.engine_check import Finding, check_engine
    from turnbridge.logs import configure_logging

    counts, began = Counter[str](), time.monotonic()

    def show(finding: Finding) -> None:
        counts[finding.verdict] += 1
        line = Text.assemble((f"{finding.verdict:6}", VERDICTS[finding.verdict]), f"{finding.subject:27}")
        console.print(line + Text(finding.detail), soft_wrap=True)

    configure_logging("error")
    console.print("\nOn the engine:\n" if settings.engine_url else "\nStarting vLLM, which can take minutes.\n")
    try:
        asyncio.run(check_engine(settings, renderer, max_gap, show))
    except StartupError as error:
        _exit(_NOT_CHECKED, str(error))
    tally = ", ".join(f"{counts[verdict]} {verdict}" for verdict in VERDICTS if counts[verdict])
    console.print(f"\n{tally}, in {time.monotonic() - began:.0f} s.")
    if counts["FAIL"]:
        raise typer.Exit(_FAILED)


def _exit(status: int, message: str) -> NoReturn:
    typer.echo(f"turnbridge: {message}", err=True)
    raise typer.Exit(status)


def _facts(renderer: "Renderer") -> Table:
    able = renderer.abilities
    roles = [role for role in ("system", "user", "assistant", "tool") if role in able.roles]
    media = [
        f"{modality} (in {', '.join(role for role in roles if (role, modality) in able.media)})"
        for modality in sorted(renderer.modalities)
    ]
    rows = {
        "profiles": ", ".join(renderer.profile_names) or "none",
        "roles": ", ".join(roles),
        "modalities": "\n".join(["text", *media, *filter(None, [renderer.no_media])]),
        **({"vLLM needs": " ".join(renderer.engine_flags)} if renderer.engine_flags else {}),
        "stop tokens": ", ".join(f"{renderer.decode([id])} ({id})" for id in renderer.stop_token_ids),
        "placeholders": ", ".join(renderer.banned_words) or "none",
        "reasoning": "parsed" if renderer.parses_reasoning else "left in content",
        "tools": _tool_support(renderer),
        "calls in a tail": {0: "refused", 1: "one a message", None: "any number"}[able.max_calls],
    }
    table = Table.grid(padding=(0, 2))
    for name, value in rows.items():
        table.add_row(Text(name, "bold"), Text(value))
    return table


def _tool_support(renderer: "Renderer") -> str:
    setup = Setup([CAMERA])
    try:
        renderer.check_setup(setup)
    except BridgeError as error:
        return f"refused. {error}"
    try:
        renderer.call_grammar(setup, ["look"], parallel=False)
    except BridgeError:
        return "parsed, but tool_choice cannot force a call"
    return "parsed, and tool_choice can force a call"


def _example(renderer: "Renderer") -> Text:
    media = [Attachment(name, "") for name in sorted(renderer.modalities) if ("user", name) in renderer.abilities.media]
    opening = [Message("system", ("Be brief.",))] if "system" in renderer.abilities.roles else []
    first = renderer.render(Setup(), [*opening, Message("user", (*media, "What is this?"))], None, max_tokens=ROOM)

    sampled = [*renderer.encode("A lighthouse."), renderer.stop_token_ids[0]]
    parser = renderer.parser(Setup(), first, ())
    parser.feed(sampled)
    reply, _ = parser.finish(None, cut=False)
    previous = Previous(Message("assistant", (reply.content,)), reply.carry)
    second = renderer.render(Setup(), [Message("user", ("Where is it?",))], previous, max_tokens=ROOM)
    return Text.assemble(
        _coloured(renderer, first), (renderer.decode(sampled), STYLES["sampled"]), _coloured(renderer, second)
    )


def _coloured(renderer: "Renderer", tail: Tail) -> Text:
    content = {at for start, end in tail.content for at in range(start, end)}
    pieces = enumerate(renderer.pieces(tail.token_ids))
    return Text.assemble(*((piece, STYLES["content" if at in content else "scaffolding"]) for at, piece in pieces))
