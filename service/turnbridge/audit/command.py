"""`turnbridge audit`: ask a running service to prove a rollout's samples."""

from collections.abc import Iterator
from typing import Annotated, NoReturn

import msgspec
import typer

from turnbridge.audit.report import LogprobGap, SampleAudit
from turnbridge.errors import BridgeError

_FAILED, _NOT_AUDITED = 1, 2


def audit(
    rollout: Annotated[str, typer.Argument(help="A rollout's id.", metavar="ROLLOUT")],
    url: Annotated[str | None, typer.Option(help="The service. [TURNBRIDGE_URL, or http://127.0.0.1:8400]")] = None,
    api_key: Annotated[str | None, typer.Option(help="The operator's key. [TURNBRIDGE_API_KEY]")] = None,
    leaf: Annotated[
        list[str] | None, typer.Option(metavar="TURN", help="Only the branch to this turn. Repeatable.")
    ] = None,
    max_gap: Annotated[
        float | None, typer.Option(min=0, metavar="NATS", help="Fail if a logprob differs by more.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
) -> None:
    """Send a rollout's samples through the engine again, and compare tokens, logprobs and routing.

    Exits with 1 if tokens differ or --max-gap is exceeded, and with 2 if there was nothing to compare.
    """
    from turnbridge.client import Client

    try:
        with Client(url, api_key, retry_for=10) as client:
            report = client.rollout(rollout).audit(leaf)
    except (BridgeError, ValueError) as error:
        _exit(_NOT_AUDITED, str(error))
    if not report.samples:
        _exit(_NOT_AUDITED, "The rollout has no samples.")
    typer.echo(msgspec.json.encode(report) if as_json else "\n\n".join(map(_describe, report.samples)))
    if not report.tokens_match:
        _exit(_FAILED, "The engine's tokens differ from the stored ones.")
    if max_gap is not None:
        gaps = [sample.logprobs.max for sample in report.samples if sample.logprobs]
        if not gaps:
            _exit(_NOT_AUDITED, "No logprob could be held to --max-gap.")
        if max(gaps) > max_gap:
            _exit(_FAILED, f"A logprob differs by {max(gaps):.2g}, which is more than --max-gap.")


def _exit(status: int, message: str) -> NoReturn:
    typer.echo(f"turnbridge: {message}", err=True)
    raise typer.Exit(status)


def _describe(sample: SampleAudit) -> str:
    head = f"{sample.leaf}: {sample.num_tokens} tokens, {sample.num_sampled} sampled"
    return "\n".join([head, *(f"  {topic:9} {text}" for topic, text in _findings(sample))])


def _findings(sample: SampleAudit) -> Iterator[tuple[str, str]]:
    if wrong := sample.mismatch:
        stored, engine = ("nothing" if token is None else token for token in (wrong.stored, wrong.engine))
        yield "tokens", f"MISMATCH at {wrong.position}, in {wrong.turn}: stored {stored}, engine {engine}"
        return
    yield "tokens", "match"
    if sample.engine_version is None or not sample.sampled_versions:
        yield "weights", "unknown: the engine names no version"
    elif sample.sampled_versions == [sample.engine_version]:
        yield "weights", f"unchanged ({sample.engine_version!r})"
    else:
        then = ", ".join(map(repr, sample.sampled_versions))
        yield "weights", f"moved from {then} to {sample.engine_version!r}, so logprobs and routing may differ"
    if sample.logprobs:
        yield "logprobs", _gap(sample.logprobs, "tokens")
    if sample.stale_logprobs:
        yield "logprobs", _gap(sample.stale_logprobs, "tokens of other weights")
    for reason, count in sample.unscored.items():
        yield "logprobs", f"{count} tokens not compared ({reason})"
    if agree := sample.routing:
        yield "routing", f"{agree.rows:.2%} of {agree.num_rows} rows agree ({agree.layers:.2%} layer by layer)"


def _gap(gap: LogprobGap, what: str) -> str:
    return f"mean gap {gap.mean:.1e}, largest {gap.max:.1e} at {gap.position}, over {gap.num_tokens} {what}"
