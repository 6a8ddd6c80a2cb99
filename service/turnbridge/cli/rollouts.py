"""`turnbridge list`, `export` and `delete`: a step's rollouts, from one service or from all behind the proxy."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import datetime
from typing import TYPE_CHECKING, Annotated, NoReturn, get_args

import msgspec
import typer

from turnbridge.errors import BridgeError

if TYPE_CHECKING:
    from turnbridge.client import Client, Sample
    from turnbridge.client.bulk import Filters
    from turnbridge.wire.rollouts import RolloutSummary

_RETRY_SECONDS = 10
_BATCH_BYTES = 2**24

Url = Annotated[str | None, typer.Option(help="The service. [TURNBRIDGE_URL, or http://127.0.0.1:8400]")]
ApiKey = Annotated[str | None, typer.Option(help="The operator's key. [TURNBRIDGE_API_KEY]")]
Group = Annotated[str | None, typer.Option(help="Only this group.")]
Metadata = Annotated[list[str] | None, typer.Option(metavar="KEY=VALUE", help="Only with this metadata. Repeatable.")]
Finished = Annotated[bool | None, typer.Option("--finished/--unfinished", help="Only those. [both]")]
Failed = Annotated[bool | None, typer.Option("--failed/--not-failed", help="Only those.")]
MinVersion = Annotated[int | None, typer.Option(metavar="N", help="Only those that no older weights sampled.")]


def _fail(message: str) -> NoReturn:
    typer.echo(f"turnbridge: {message}", err=True)
    raise typer.Exit(1)


@contextmanager
def _connected(url: str | None, api_key: str | None) -> Iterator["Client"]:
    from turnbridge.client import Client

    try:
        with Client(url, api_key, retry_for=_RETRY_SECONDS) as client:
            yield client
    except BrokenPipeError:  # as after `| head`, which typer ends quietly
        raise
    except (BridgeError, ValueError, OSError) as error:
        _fail(str(error))


def _filters(
    group: str | None, pairs: list[str] | None, finished: bool | None, failed: bool | None, min_version: int | None
) -> "Filters":
    metadata: dict[str, str] = {}
    for pair in pairs or ():
        key, equals, value = pair.partition("=")
        if not (key and equals) or key in metadata:
            raise typer.BadParameter(f"{pair!r} must be KEY=VALUE, with each key once.", param_hint="--metadata")
        metadata[key] = value
    return {"group": group, "metadata": metadata, "finished": finished, "failed": failed, "min_version": min_version}


def list_rollouts(
    url: Url = None,
    api_key: ApiKey = None,
    group: Group = None,
    metadata: Metadata = None,
    finished: Finished = None,
    failed: Failed = None,
    min_version: MinVersion = None,
    order: Annotated[str, typer.Option(help="oldest, newest, finished, reward, tokens, duration, ...")] = "oldest",
    as_json: Annotated[bool, typer.Option("--json", help="Print each whole summary as a line of JSON.")] = False,
) -> None:
    """List rollouts, one on each line."""
    from turnbridge.wire.rollouts import Order

    if (chosen := next((each for each in get_args(Order) if each == order), None)) is None:
        raise typer.BadParameter(f"Use one of {', '.join(get_args(Order))}.", param_hint="--order")
    filters = _filters(group, metadata, finished, failed, min_version)
    with _connected(url, api_key) as client:
        for number, summary in enumerate(client.rollouts(order=chosen, page_size=1000, **filters)):
            if not (number or as_json):
                heads = ("CREATED", "STATE", "REWARD", "TURNS", "TOKENS", "SAMPLED", "VERSIONS", "GROUP")
                typer.echo(_columns("ID".ljust(len(summary.id)), *heads))
            typer.echo(msgspec.json.encode(summary) if as_json else _line(summary))


def _columns(*cells: object) -> str:
    return "{}  {:19}  {:8}  {:>8}  {:>5}  {:>8}  {:>8}  {:10}  {}".format(*cells)


def _line(summary: "RolloutSummary") -> str:
    names = ",".join(summary.weight_versions) or "-", summary.group or "-"
    return _columns(
        summary.id,
        f"{datetime.fromtimestamp(summary.created_at):%Y-%m-%dT%H:%M:%S}",
        "failed" if summary.failed else "finished" if summary.finished else "running",
        "-" if summary.reward is None else f"{summary.reward:.4g}",
        *(summary.num_turns, summary.num_tokens, summary.num_sampled),
        *(name if name.isprintable() else ascii(name) for name in names),
    )


def export(
    file: Annotated[str, typer.Argument(help="NAME.jsonl or NAME.parquet: a path, or a URL.", metavar="FILE")],
    url: Url = None,
    api_key: ApiKey = None,
    group: Group = None,
    metadata: Metadata = None,
    finished: Finished = None,
    failed: Failed = None,
    min_version: MinVersion = None,
    label: Annotated[list[str] | None, typer.Option(help="Train only on turns with this label. Repeatable.")] = None,
    abandoned: Annotated[
        bool | None, typer.Option("--abandoned/--not-abandoned", help="Only those samples. [both]")
    ] = None,
    messages: Annotated[bool, typer.Option(help="Write messages and tools.")] = True,
    routed_experts: Annotated[bool, typer.Option(help="Write routing.")] = True,
) -> None:
    """Write samples to a file, one in each row. Failed rollouts are left out, unless --failed asks for them.

    FILE appears only once it is whole.
    """
    from turnbridge.cli.files import sample_file

    filters = _filters(group, metadata, finished, bool(failed), min_version)
    with _connected(url, api_key) as client, sample_file(file) as write:
        summaries = list(client.rollouts(page_size=1000, **filters))
        samples = client.samples(
            summaries,
            label=label or None,
            abandoned=abandoned,
            messages=messages,
            routed_experts=routed_experts,
            batch_bytes=_BATCH_BYTES,
        )
        num_samples = num_rollouts = 0
        for sample in _with_progress(samples, summaries):
            write(sample)
            num_samples, num_rollouts = num_samples + 1, num_rollouts + (sample.index == 0)
    typer.echo(f"Wrote {num_samples} samples of {num_rollouts} rollouts.", err=True)


def _with_progress(samples: Iterable["Sample"], summaries: list["RolloutSummary"]) -> Iterator["Sample"]:
    """The bar counts rollouts, and shows only on a terminal."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    console, done = Console(stderr=True), {summary.id: at for at, summary in enumerate(summaries, start=1)}
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, console=console, disable=not console.is_terminal) as progress:
        task = progress.add_task("Exporting", total=len(done))
        for sample in samples:
            yield sample
            progress.update(task, completed=done[sample.rollout])
        progress.update(task, completed=len(done))


def delete(
    url: Url = None,
    api_key: ApiKey = None,
    group: Group = None,
    metadata: Metadata = None,
    finished: Finished = None,
    failed: Failed = None,
    min_version: MinVersion = None,
) -> None:
    """Delete the rollouts that `list` shows with the same filters. At least one filter is needed."""
    filters = _filters(group, metadata, finished, failed, min_version)
    with _connected(url, api_key) as client:
        typer.echo(f"Deleted {client.delete(**filters)} rollouts.")
