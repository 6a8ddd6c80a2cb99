"""`turnbridge check`: how a model will be served, found without an engine."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from turnbridge.chat import Attachment, Message, Setup
from turnbridge.errors import BridgeError, StartupError
from turnbridge.render.types import Previous, Tail

if TYPE_CHECKING:
    from turnbridge.render import Renderer

STYLES = {"scaffolding": "cyan", "content": "bold yellow", "sampled": "bold green"}
ROOM = 1 << 20
CAMERA = {
    "type": "function",
    "function": {"name": "look", "description": "Take a photo.", "parameters": {"type": "object", "properties": {}}},
}


def check(
    model: Annotated[str, typer.Argument(help="A Hub name or a folder.", metavar="MODEL")],
    profile: Annotated[Path | None, typer.Option(help="A model profile to lay over the built-in ones.")] = None,
    chat_template: Annotated[Path | None, typer.Option(help="A Jinja template to use in place of the model's.")] = None,
) -> None:
    """Show how a model's turns are rendered and parsed. Needs no engine and fetches no weights."""
    from turnbridge.render import Renderer

    try:
        renderer = Renderer.load(model, profile=profile, chat_template=chat_template)
        facts, example = _facts(renderer), _example(renderer)
    except (StartupError, BridgeError) as error:
        typer.echo(f"turnbridge: {error}", err=True)
        raise typer.Exit(1) from None
    console = Console(highlight=False)
    console.print(facts)
    legend = Text(", ").join(Text(kind, style) for kind, style in STYLES.items())
    console.print(Text.assemble("\nTwo turns, the second bridged onto the first (", legend, "):\n"))
    console.print(example, soft_wrap=True)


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
        "modalities": "\n".join(["text", *media]),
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
