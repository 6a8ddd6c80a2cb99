"""SmolVLM on real vLLM, by its Hub name: a trained model, so its answers show that each image arrives."""

import json
import os
import re
import shlex
import subprocess
import sys

from tests.engine.rollouts import assert_media, play, prompt_of, served
from tests.engine.vllm_client import Vllm
from tests.support import media
from tests.support.paths import ENGINE_COMMAND, ROOT
from tests.support.real_engine import SMOLVLM, START_TIMEOUT
from tests.support.service import service_process


async def test_it_names_the_colour_of_each_new_image(smolvlm_engine, tmp_path):
    # On some other sequences this small model repeats its last answer, through vLLM's own chat route as well.
    colours = ["red", "blue", "green"]
    images = [media.image(colour, (256, 256)) for colour in colours]
    tails = [media.user(media.image_part(data), "What colour is this image? Answer with one word.") for data in images]
    async with served(smolvlm_engine, tmp_path) as api, Vllm(smolvlm_engine.url) as vllm:
        turns, sample = await play(api, *tails, sampling={"max_tokens": 8, "temperature": 0})
        assert prompt_of(turns[0]) == await vllm.chat_prompt(tails[:1])
    assert [turn["message"]["content"].strip(" .").lower() for turn in turns] == colours
    assert_media(sample, *(("image", data) for data in images))
    # Each range also holds three wrapper tokens, which take no embedding.
    assert ([item["length"] for item in sample["media"]], sum(sample["mm_token_type_ids"])) == ([67] * 3, 3 * 64)


def test_the_demo_plays_a_rollout_that_its_curl_line_goes_on_with(smolvlm_engine, tmp_path):
    demo = subprocess.run(
        [sys.executable, ROOT / "examples/demo.py", "--engine-command", ENGINE_COMMAND],
        env=os.environ | {"TMPDIR": str(tmp_path), "COLUMNS": "200"},
        capture_output=True,
        text=True,
        timeout=START_TIMEOUT,
    )
    assert demo.returncode == 0, demo.stderr
    turns = re.findall(
        r"Turn \d, a (\w+) image: (\d+) logical tokens, (\d+) expanded.*\n.*Assistant: (\w+)", demo.stdout
    )
    assert [(colour, int(expanded) - int(logical), answer) for colour, logical, expanded, answer in turns] == [
        (colour, 66, colour.title()) for colour in ("red", "blue", "green")
    ]

    serve, _, curl = demo.stdout.splitlines()[-3:]
    _, verb, model, _, data_dir, *_ = shlex.split(serve)
    assert (verb, model) == ("serve", SMOLVLM)
    with service_process(tmp_path, model, "--data-dir", data_dir, "--engine-url", smolvlm_engine.url) as process:
        turn = json.loads(subprocess.check_output(shlex.split(curl.replace("http://127.0.0.1:8400", process.url))))
    assert turn["start"] == sum(int(expanded) for _, _, expanded, _ in turns)
    assert turn["message"]["content"]
