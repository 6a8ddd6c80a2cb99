"""The benchmarks run, send what they say, and notice a run that skipped work. Nothing here is timed."""

import io
import os
import re
import subprocess
import sys

import msgspec
import numpy as np
import pytest
from PIL import Image

from benchmarks import compare, inputs, node, servers
from benchmarks.engine import fake_engine
from benchmarks.features import features
from benchmarks.harnesses import DIALECTS
from benchmarks.plot import plot
from benchmarks.processes import Invalid, Meter
from benchmarks.report import DOCS, fill, page_with
from benchmarks.serving import interval, table_row
from benchmarks.workloads import Player, Workload
from tests.support import media
from tests.support.service import QWEN

SMALL = Workload(num_turns=3, num_rollouts=2, reply_tokens=50)


async def test_every_dialect_does_the_same_job():
    async with fake_engine(QWEN, shape="prime-rl") as engine, servers.turnbridge(engine) as server:
        held = []
        for dialect in DIALECTS:
            for stream in (False, True):
                harnesses = await Player(server, engine, dialect, stream=stream).play(SMALL)
                traffic = await engine.take_traffic()
                assert (traffic.num_requests, traffic.num_bridged, len(traffic.seconds)) == (6, 4, 6)
                assert [harness.num_sampled for harness in harnesses] == [150, 150]
                held.append([await server.held(harness.rollout) for harness in harnesses])
        first, second = held[0]
        assert (first.num_turns, len(first.samples)) == (3, 1)
        assert first != second
        assert held == [held[0]] * len(held)

        forking = SMALL.but(num_turns=5, num_rollouts=1, modality="image", media_bytes=1000, keep_images=3)
        (harness,) = await Player(server, engine, "chat").play(forking)
        assert msgspec.json.encode(harness.history).count(b"data:image") == 3
        assert len((await server.held(harness.rollout)).samples) == forking.num_samples == 3


async def test_a_comparison_counts_and_reports(tmp_path):
    workload = SMALL.but(modality="image")
    async with fake_engine(QWEN, shape="prime-rl") as engine:
        run = await compare.measure(engine, workload, "native", latency_turns=3)
    assert (len(run.samples), len(run.added), len(run.cpu_by_turn)) == (2, 3, 3)
    assert 400_000 < run.load.engine_bytes < 420_000  # one screenshot in base64, and no earlier one

    def with_load(**load):
        return msgspec.structs.replace(run, load=msgspec.structs.replace(run.load, **load))

    ours = with_load(cpu=0.005, memory_gain=10e6, engine_bytes=1)
    theirs = [with_load(cpu=cpu, memory_gain=40e6, engine_bytes=11) for cpu in (0.2, 0.05, 0.02)]
    slower = with_load(cpu=0.02, memory_gain=10e6, engine_bytes=1)
    runs = {"screens": {"peer": theirs, "native": [slower, ours, ours], "chat": [slower, ours, ours]}}
    native, chat = next(table.rows for table in compare.tables(runs) if table.name == "verifiers-ratios")
    assert native[2:6] == ["10.0x", "10.0, 10.0, 4.0", "13x **missed**", "20x **missed**"]
    assert native[6:] == ["4.0x", "5x **missed**", "11.0x", "10x met"]
    assert chat[4] == "9x met"
    runs = compare.medians(runs)
    assert runs["screens"]["peer"].load.cpu == 0.05
    plot(runs, tmp_path / "plot.png")
    assert Image.open(tmp_path / "plot.png").format == "PNG"

    compare.require_same_samples(runs["screens"])
    with pytest.raises(Invalid, match="samples of chat differ"):
        compare.require_same_samples({"peer": run, "chat": msgspec.structs.replace(run, samples=run.samples[::-1])})


def test_the_node_adds_up_both_processes():
    theirs, ours = np.full((3, 26), 0.03), np.tile([0.02, 0.005], (3, 26, 1))
    theirs[:, -1] = 0.2, 0.07, 0.05
    first, *_, last = node.table(theirs, ours).rows
    assert first == ["1", "30.0 ms", "20.0 ms", "5.00 ms", "25.0 ms", "1.2x", ""]
    assert last[-2:] == ["2.8x", "3x **missed**"]


@pytest.mark.extra
async def test_features_run():
    (table,) = await features("continuing|omit|new tools|resumed", say=lambda _: None)
    assert [row[1] for row in table.rows] == [
        "cut after 150 or 1,500 tokens",
        "message of 2,400 or 24,000 characters",
        "10 or 100 tools",
        "reply of 150 or 1,500 tokens",
    ]


def test_inputs_can_come_from_a_folder(tmp_path):
    (tmp_path / "text.txt").write_text("Grüße <|im_end|>你好。" * 120_000)
    (tmp_path / "pictures").mkdir()
    (tmp_path / "pictures/a.jpg").write_bytes(media.image(format="jpeg"))
    script = """if True:
        import io, PIL.Image
        from benchmarks import inputs
        assert inputs.code(0, 18) == "Grüße 你好。\\n[step 0]"
        first, second = (inputs.screenshot(step, 0) for step in range(2))
        assert first != second and PIL.Image.open(io.BytesIO(first)).tobytes()
        assert inputs.media_part("image", 0, 0)["image_url"]["url"].startswith("data:image/jpeg")
    """
    paths = {inputs.TEXT_VARIABLE: str(tmp_path / "text.txt"), inputs.PICTURES_VARIABLE: str(tmp_path / "pictures")}
    subprocess.run([sys.executable, "-c", script], cwd=DOCS.parent, env=os.environ | paths, check=True)


def test_inputs_have_the_stated_sizes_and_never_repeat():
    texts = {inputs.code(step, 2400) for step in range(100)}
    assert (len(texts), {*map(len, texts)}) == (100, {2400})
    first, second = (inputs.screenshot(step, 300_000) for step in range(2))
    assert first != second
    assert len(first) == pytest.approx(300_000, rel=0.03)
    assert np.array(Image.open(io.BytesIO(first))).shape == (720, 1280, 3)


def test_the_meter_counts_child_processes():
    meter = Meter(os.getpid())
    before = meter.cpu() - meter.own_cpu()
    subprocess.run([sys.executable, "-c", "import time\nwhile time.process_time() < 0.2: pass"], check=True)
    assert meter.cpu() - meter.own_cpu() - before > 0.15


def test_the_interval_is_students():
    ratios = np.exp([0.1, 0.3] * 4)
    expected = np.exp([0.2, 0.2 - 0.0894, 0.2 + 0.0894])
    assert interval(np.stack([np.ones(8), ratios], axis=1)) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    ("ratios", "expected"),
    [([1.01, 1.012], "2%: met"), ([0.9, 1.2], "within the noise"), ([1.03, 1.04], "2%: **missed**")],
)
def test_a_slower_side_misses_only_beyond_the_noise(ratios, expected):
    assert table_row("", 1, np.array([[1, ratio, 0] for ratio in ratios * 4]))[5] == expected


def test_the_manual_has_a_place_for_every_table():
    source = "".join(file.read_text() for file in DOCS.with_name("benchmarks").glob("*.py"))
    names = set(re.findall(r'Table\(\s*"(\w+)"', source)) - {"profile"}
    assert {"forks", "serving"} < names
    names |= {f"{peer.name}-{kind}" for peer in (compare.VERIFIERS, compare.AGENTCORE) for kind in ("costs", "ratios")}
    for name in names:
        for place in (name, "hardware"):
            assert f"<!-- {place} -->\n\\1 new\n<!-- /{place} -->" in fill(
                page_with(name).read_text(), place, "\\1 new"
            )
