"""What a computer-use rollout costs the trainer and a real engine, under each way of dropping old screenshots."""

import msgspec

from benchmarks import inputs, servers
from benchmarks.harnesses import Chat
from benchmarks.real_vllm import SMALL_IMAGES, Vllm
from benchmarks.report import Table
from tests.support import media
from tests.support.service import QWEN

_WAYS = {
    "keep all": ({}, None),
    "the harness keeps the last 3": ({}, 3),
    "`media_window: {keep: 3, max: 10}`": ({"media_window": {"keep": 3, "max": 10}}, None),
}
_COLUMNS = ["screenshots", "samples", "tokens to train on", "prompt tokens", "from the prefix cache", "computed"]


async def window(num_steps=50):
    rows, limit = [], f'--limit-mm-per-prompt={{"image":{num_steps},"video":0}}'
    engine = Vllm(QWEN, 16, "--dtype=float32", "--max-model-len=32768", limit, SMALL_IMAGES)
    async with servers.turnbridge(engine) as server:
        for number, (way, (options, keep)) in enumerate(_WAYS.items()):
            rollout = await server.open_one(sampling=engine.sampling, cache_salt=str(number), **options)
            harness = Chat(server, rollout, None)
            for step in range(num_steps):
                if keep:
                    harness.drop_images(keep - 1)
                await harness.turn([media.user(media.image_part(inputs.picture(step)), f"Screen {step}. What next?")])
            samples = msgspec.json.decode(await server.export(rollout, "media=table&routed_experts=false", {}))[
                "samples"
            ]
            turns = msgspec.json.decode(await server.send("GET", f"/rollouts/{rollout.id}"))["turns"]
            num_prompt = sum(turn["usage"]["prompt_tokens"] for turn in turns)
            num_cached = sum(turn["usage"]["prompt_tokens_details"]["cached_tokens"] for turn in turns)
            counts = [len(samples), sum(len(sample["token_ids"]) for sample in samples), num_prompt]
            rows.append(
                [way, *(f"{n:,}" for n in counts), f"{num_cached / num_prompt:.0%}", f"{num_prompt - num_cached:,}"]
            )
    return [Table("window", f"{num_steps} screenshots on real vLLM", _COLUMNS, rows)]
