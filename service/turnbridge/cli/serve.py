"""`turnbridge serve`. Its flags are made from the settings, so each is declared once."""

import os
from inspect import Parameter, Signature
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from turnbridge.engine.flags import hub_token, with_engine_flags
from turnbridge.errors import StartupError
from turnbridge.settings import Settings, load_settings


class ServeCommand(TyperCommand):
    """Sets apart what follows `--`, so that it is never taken for MODEL and a stray word never reaches vLLM."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        at = args.index("--") if "--" in args else len(args)
        ctx.meta["engine_args"] = args[at + 1 :] or None
        return super().parse_args(ctx, args[:at])


def settings_from(ctx: typer.Context) -> Settings:
    flags = ctx.params | {"engine_args": ctx.meta["engine_args"]}
    config = flags.pop("config")
    given = {name: value for name, value in flags.items() if value not in (None, ())}
    return prepared(load_settings(given, config and Path(config)))


def prepared(settings: Settings) -> Settings:
    """With what vLLM's flags say about the checkpoint, and their token where the Hub's client looks for it."""
    os.environ.update(hub_token(settings.engine_args))
    return with_engine_flags(settings)


def serve(ctx: typer.Context, **_: Any) -> None:
    """Run the service. Without --engine-url it starts vLLM, and flags after -- go to vLLM.

    Each setting is also a TURNBRIDGE_* variable and a key of the TOML file.
    """
    try:
        settings = settings_from(ctx)
        from turnbridge.process import serve as run

        run(settings)
    except StartupError as error:
        typer.echo(f"turnbridge: {error}", err=True)
        raise typer.Exit(1) from None


def _parameter(name: str, kind: Any, info: Any) -> Parameter:
    return Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind | None, info])


def _signature() -> Signature:
    config = typer.Option(help="A TOML file of settings.", envvar="TURNBRIDGE_CONFIG", metavar="FILE")
    parameters = [
        Parameter("ctx", Parameter.KEYWORD_ONLY, annotation=typer.Context),
        _parameter("model", str, typer.Argument(help=Settings.model_fields["model"].description, metavar="MODEL")),
        _parameter("config", str, config),
    ]
    for name, field in Settings.model_fields.items():
        if name not in ("model", "engine_args"):
            is_switch = field.annotation is bool
            text = (
                f"{field.description}"
                if field.default in (None, False, [])
                else f"{field.description} [{field.default}]"
            )
            option = typer.Option(help=text, metavar=None if is_switch else "VALUE")
            parameters.append(
                _parameter(name, bool if is_switch else list[str] if name == "engine_url" else str, option)
            )
    return Signature(parameters)


serve.__signature__ = _signature()  # type: ignore[attr-defined]
serve.__annotations__ = {}
