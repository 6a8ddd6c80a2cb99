"""`turnbridge list`, `export` and `delete`, with the files read back by pandas, `datasets` and pyarrow."""

import asyncio
import json

import pytest
from aiohttp import web
from typer.testing import CliRunner

from tests.support import media
from tests.support.served import WEATHER, WEATHER_CALL
from tests.support.step import play
from turnbridge.cli import app
from turnbridge.client import ConnectionFailed, tool_result, user
from turnbridge.client.transport import Transport

heavy = pytest.mark.extra


@pytest.fixture
def command(api):
    return lambda *args, **options: asyncio.to_thread(
        CliRunner().invoke, app, [*map(str, args), "--url", api.url], **options
    )


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out"


async def varied(client, engine):
    """A rollout with most of what a plain one lacks."""
    rollout = await client.create(tools=[WEATHER], metadata={"step": "x", "task": {"ids": [1]}}, group="g")
    engine.script(WEATHER_CALL, "<tool_call>\nnonsense\n</tool_call>")
    turn = await rollout.turn(user("Where?", media.noise_image(0, (256, 256))), label="main")
    await rollout.turn(tool_result(turn.message.tool_calls[0], "Rain"), stop=["END"], logit_bias={"5": 1})
    await rollout.finish(0.5, turn_rewards={turn.id: -1})
    return rollout


def load_dataset(path):
    import datasets

    datasets.config.HF_HUB_OFFLINE = True

    kind = {".jsonl": "json", ".parquet": "parquet"}[path.suffix]
    return datasets.load_dataset(kind, data_files=str(path), split="train", cache_dir=str(path.parent / "cache"))


async def test_list_export_and_delete_take_the_same_filters(command, client, api, folder):
    made = [await play(client, "g", 4, metadata={"step": n // 3}) for n in range(4)]
    await made[0].finish(failed=True)
    head, *lines = (await command("list", "--metadata", "step=0")).stdout.splitlines()
    assert head.split()[:4] == ["ID", "CREATED", "STATE", "REWARD"]
    assert [line.split()[:3:2] for line in lines] == [
        [made[0].id, "failed"],
        *([each.id, "finished"] for each in made[1:3]),
    ]
    lines = (await command("list", "--json", "--order", "newest", "--group", "g")).stdout.splitlines()
    assert list(map(json.loads, lines)) == (await api.call("GET", "/rollouts?order=newest"))["rollouts"]

    result = await command("export", folder / "step.jsonl", "--metadata", "step=0", env={"TTY_COMPATIBLE": "1"})
    assert "2/2" in result.stderr and "Wrote 2 samples of 2 rollouts." in result.stderr
    rows = list(map(json.loads, (folder / "step.jsonl").read_text().splitlines()))
    assert rows == (await api.call("GET", "/samples?metadata.step=0&messages=true"))["samples"]

    assert (await command("delete", "--metadata", "step=0")).stdout == "Deleted 3 rollouts.\n"
    assert [each.id async for each in client.rollouts()] == [made[3].id]


async def test_a_bad_command_says_why_and_changes_nothing(command, client, api, folder):
    await play(client, "g", 1)
    for args, text in [
        (["delete"], "which rollouts"),
        (["delete", "--metadata", "step"], "KEY=VALUE"),
        (["delete", "--metadata", "step=1", "--metadata", "step=2"], "each key once"),
        (["list", "--order", "best"], "reward_desc"),
        (["export", folder / "step.csv"], ".jsonl or .parquet"),
        (["export", folder / "none/step.jsonl"], "no folder"),
    ]:
        result = await command(*args)
        assert result.exit_code and text in result.stderr, result.output
    assert (await api.metric("stored_rollouts"), list(folder.iterdir())) == (1, [])


@pytest.mark.parametrize("name", ["step.jsonl", pytest.param("step.parquet", marks=heavy)])
async def test_a_failed_export_leaves_the_earlier_file_and_no_other(command, client, folder, monkeypatch, name):
    for _ in range(3):
        await play(client, "g", 3)
    (folder / name).write_text("earlier")
    fetch, exports = Transport.fetch, []

    async def lose_the_third(self, request, *args):
        exports.extend([request] * (request.path == ("samples",)))
        if len(exports) == 3:
            raise ConnectionFailed("The service is gone.")
        return await fetch(self, request, *args)

    monkeypatch.setattr(Transport, "fetch", lose_the_third)
    monkeypatch.setattr("turnbridge.cli.rollouts._BATCH_BYTES", 1)
    result = await command("export", folder / name)
    assert (result.exit_code, result.stderr) == (1, "turnbridge: The service is gone.\n")
    assert [(path.name, path.read_text()) for path in folder.iterdir()] == [(name, "earlier")]


@heavy
@pytest.mark.parametrize("num_plain", [1, 24])
@pytest.mark.parametrize("name", ["step.jsonl", "step.parquet"])
async def test_datasets_and_pandas_read_messages_and_media(command, client, api, engine, folder, name, num_plain):
    """With 24, the first 10 MB have no image, tool, reward or label. pyarrow 27 reads no JSON line above 1 MB."""
    import pandas as pd

    for _ in range(num_plain):
        await play(client, None, None, finish=False, metadata={"step": 1, "notes": "x" * 500_000})
    rollout = await varied(client, engine)
    assert (await command("export", (folder / name).as_uri())).exit_code == 0
    (expected,) = await api.samples(rollout.id, messages="true")

    rows = {row["rollout"]: row for row in await asyncio.to_thread(load_dataset, folder / name)}
    row = rows[rollout.id]
    assert len(rows) == num_plain + 1
    for key in ("token_ids", "mask", "messages", "media", "metadata", "tools", "reward", "turn_spans"):
        assert row[key] == expected[key], key
    assert row["logprobs"] == pytest.approx(expected["logprobs"])

    is_parquet = name.endswith("parquet")
    frame = pd.read_parquet(folder / name) if is_parquet else pd.read_json(folder / name, lines=True)
    row = frame.set_index("rollout").loc[rollout.id]
    assert (json.loads(row.messages) if is_parquet else row.messages) == expected["messages"]
    assert (list(row.token_ids), list(row.media), len(frame)) == (expected["token_ids"], expected["media"], len(rows))


@heavy
async def test_parquet_has_one_schema_and_exact_arrays(command, client, engine, folder):
    import pyarrow.parquet as pq

    await command("export", folder / "empty.parquet")
    engine.options.sampling_masks = True
    await (rollout := await client.create(sampling={"top_k": 5}, top_logprobs=3)).turn(user(media.image()))
    await command("export", folder / "one.parquet")
    empty, one = pq.read_table(folder / "empty.parquet"), pq.read_table(folder / "one.parquet")
    assert (empty.num_rows, empty.schema) == (0, one.schema)
    (row,), (sample,) = one.to_pylist(), await rollout.samples()
    assert (row["logprobs"], row["routed_experts"]["data"]) == (sample.logprobs.tolist(), sample.routed_experts.data)
    assert row["sampling_mask"]["ids"] == sample.sampling_mask.ids.tolist()
    assert row["top_logprobs"]["logprobs"] == sample.top_logprobs.logprobs.tolist()


class Bucket:
    """As much of S3 as an upload needs."""

    def __init__(self):
        self.objects, self.parts, self.is_full = {}, [], False

    async def handle(self, request):
        body = await request.read()
        if request.method == "DELETE":
            self.objects.pop(request.path, None)
        elif "uploads" in request.query:
            return web.Response(
                text="<InitiateMultipartUploadResult><UploadId>1</UploadId></InitiateMultipartUploadResult>"
            )
        elif request.method == "PUT" and self.is_full:
            return web.Response(status=403, text="<Error><Code>AccessDenied</Code><Message>Full</Message></Error>")
        elif request.method == "PUT":
            data = _unchunked(body) if "aws-chunked" in request.headers.get("Content-Encoding", "") else body
            self.parts.append(data) if "partNumber" in request.query else self.objects.update({request.path: data})
        elif request.method == "POST":
            self.objects[request.path] = b"".join(self.parts)
            return web.Response(text="<CompleteMultipartUploadResult></CompleteMultipartUploadResult>")
        return web.Response(headers={"ETag": '"1"'})


def _unchunked(body):
    head, _, rest = body.partition(b"\r\n")
    size = int(head.partition(b";")[0], 16)
    return rest[:size] + _unchunked(rest[size + 2 :]) if size else b""


@heavy
async def test_an_object_store_gets_the_whole_file_or_none(command, client, folder, aiohttp_raw_server):
    bucket = Bucket()
    server = await aiohttp_raw_server(bucket.handle)
    await play(client, "g", 1)
    options = f"scheme=http&endpoint_override=127.0.0.1:{server.port}&region=local"
    for target in (folder / "a.parquet", f"s3://name:secret@runs/a.parquet?{options}"):
        assert (await command("export", target)).exit_code == 0
    bucket.is_full = True
    result = await command("export", f"s3://name:secret@runs/b.jsonl?{options}")
    assert result.exit_code == 1 and "Full" in result.stderr
    assert bucket.objects == {"/runs/a.parquet": (folder / "a.parquet").read_bytes()}
