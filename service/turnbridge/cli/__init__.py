"""The `turnbridge` command. Each subcommand imports what it needs when it runs, so that `--help` is quick."""

import typer

from turnbridge.audit.command import audit
from turnbridge.cli.check import check
from turnbridge.cli.rollouts import delete, export, list_rollouts
from turnbridge.cli.serve import ServeCommand, serve

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


@app.callback()
def main() -> None:
    """Token-exact multi-turn, multimodal rollouts for reinforcement learning on vLLM."""


app.command(cls=ServeCommand)(serve)
app.command(cls=ServeCommand)(check)
app.command()(audit)
app.command("list")(list_rollouts)
app.command()(export)
app.command()(delete)
