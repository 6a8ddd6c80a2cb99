"""Play a rollout of three image turns on SmolVLM, and show the tokens that a trainer gets.

`scripts/demo` sets everything up and runs this. The service is started as a user would start it, and called over HTTP.
"""

import argparse
import base64
import contextlib
import io
import itertools
import json
import shlex
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from pathlib import Path

from huggingface_hub import hf_hub_download
from PIL import Image
from rich.console import Console
from rich.table import Table
from rich.text import Text
from tokenizers import Tokenizer

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
# One tile for each image, which is 64 tokens and about a second on a CPU.
VLLM_FLAGS = ["--mm-processor-kwargs", '{"do_image_splitting":false}', "--limit-mm-per-prompt", '{"image":10}']
COLOURS = ["red", "blue", "green"]
QUESTION = "What colour is this image? Answer with one word."
STYLES = {"trained on": "bold black on green", "message": "default", "image": "magenta", "template": "dim"}

console = Console(highlight=False, markup=False)


def call(url, body=None):
    data = None if body is None else json.dumps(body).encode()
    with urllib.request.urlopen(urllib.request.Request(url, data, {"content-type": "application/json"})) as response:
        return json.load(response)


def question_about(colour):
    file = io.BytesIO()
    Image.new("RGB", (256, 256), colour).save(file, "png")
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": QUESTION}]
    return {"role": "user", "content": parts}


def coloured(tokens, tokenizer):
    """The text of a turn or a sample, styled by what each token is. A run of image tokens is shown once."""
    kinds = (
        "trained on" if mask else "image" if modality else "message" if is_content else "template"
        for mask, modality, is_content in zip(
            tokens["mask"], tokens["mm_token_type_ids"], tokens["is_content"], strict=True
        )
    )
    text = Text()
    for kind, run in itertools.groupby(zip(kinds, tokens["token_ids"], strict=True), key=lambda pair: pair[0]):
        ids = [token_id for _, token_id in run]
        piece = tokenizer.decode(ids[:1] if kind == "image" else ids, skip_special_tokens=False)
        text.append(f"{piece}×{len(ids)}" if kind == "image" else piece.replace("\n", "\\n"), STYLES[kind])
    return text


def counts(tokens):
    logical, expanded = len(tokens["renderer_token_ids"]), len(tokens["token_ids"])
    return f"{logical} logical tokens, {expanded} expanded, {sum(tokens['mask'])} trained on"


def show_sample(sample, tokenizer):
    console.rule(f"The sample: {counts(sample)}", align="left")
    console.print(coloured(sample, tokenizer))
    table = Table("position", "token id", "text", "logprob", box=None, header_style="dim", padding=(0, 2, 0, 0))
    for position in itertools.compress(itertools.count(), sample["mask"]):
        token_id, logprob = sample["token_ids"][position], sample["logprobs"][position]
        piece = tokenizer.decode([token_id], skip_special_tokens=False)
        table.add_row(str(position), str(token_id), repr(piece), f"{logprob:.4f}")
    console.print("", table, "", sep="\n")


def play(url):
    """Returns the rollout's id and its last turn's."""
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    console.print("Key:", *(Text(kind, style) for kind, style in STYLES.items()), sep="  ")
    rollout = call(f"{url}/rollouts", {"sampling": {"max_tokens": 16, "temperature": 0}})["id"]
    parent = None
    for number, colour in enumerate(COLOURS, 1):
        turn = call(f"{url}/rollouts/{rollout}/turns", {"parent": parent, "messages": [question_about(colour)]})
        parent = turn["id"]
        console.rule(f"Turn {number}, a {colour} image: {counts(turn)}", align="left")
        console.print(coloured(turn, tokenizer), end="\n\n")
    (sample,) = call(f"{url}/rollouts/{rollout}/samples")["samples"]
    show_sample(sample, tokenizer)
    return rollout, parent


def wait_until_ready(process, log_path):
    """Show the service's log as progress, and return its URL."""
    with console.status("") as status:
        while process.poll() is None:
            lines = [json.loads(line) for line in log_path.read_text().split("\n")[:-1] if line.startswith("{")]
            latest = lines[-1]["event"].rpartition("] ")[2] if lines else ""
            status.update(Text(latest[: console.width - 4], "dim"))
            if url := next((line["url"] for line in lines if line["event"] == "listening"), None):
                with contextlib.suppress(OSError):
                    urllib.request.urlopen(f"{url}/readyz").close()
                    return url
            time.sleep(0.25)
    sys.exit(f"{log_path.read_text().splitlines()[-1]}\nThe service did not start. Its log is {log_path}")


@contextlib.contextmanager
def serving(command, log_path):
    """Run the service on a free port."""
    with (
        log_path.open("w") as log,
        subprocess.Popen([*command, "--port", "0", "--", *VLLM_FLAGS], stderr=log) as process,
    ):
        try:
            yield wait_until_ready(process, log_path)
        finally:
            process.terminate()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine-command", help="the vllm program (by default, the one that is installed)")
    engine_command = parser.parse_args().engine_command

    folder = Path(tempfile.mkdtemp(prefix="turnbridge-demo-"))
    command = [str(Path(sys.executable).with_name("turnbridge")), "serve", MODEL, "--data-dir", str(folder / "data")]
    command += ["--engine-command", engine_command] if engine_command else []
    console.print(f"Starting turnbridge and vLLM with {MODEL}. The first run downloads 500 MB.")
    with serving(command, folder / "service.log") as url:
        try:
            rollout, parent = play(url)
        except urllib.error.HTTPError as error:
            sys.exit(f"The service answered {error.code}: {error.read().decode()}")

    body = {"parent": parent, "messages": [{"role": "user", "content": "Name a fruit of that colour."}]}
    curl = ["curl", f"http://127.0.0.1:8400/rollouts/{rollout}/turns", "-H", "content-type: application/json"]
    curl += ["-d", json.dumps(body)]
    console.rule("The rollout is stored. To go on with it, start the service and send a turn", align="left")
    print(shlex.join([*command, "--", *VLLM_FLAGS]), shlex.join(curl), sep="\n\n")


if __name__ == "__main__":
    main()
