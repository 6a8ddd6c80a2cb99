"""Each popular family on real vLLM, with no profile given: against its chat route and a transformers forward pass."""

import asyncio
import io
import json
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import av
import numpy as np
import pytest
from msgspec import Struct

from tests.engine.rollouts import play, prompt_of
from tests.engine.vllm_client import Vllm
from tests.support import media
from tests.support.paths import ENGINE_PYTHON, ROOT
from tests.support.real_engine import running
from tests.support.service import Refused, routing_of, service

pytestmark = [pytest.mark.engine, pytest.mark.extra]


class Family(Struct):
    modalities: tuple[str, ...]
    results: str = "media"
    """What its template can put into a tool result: `media`, `text` or `nothing`."""
    call: str | None = None
    """How the model calls the tool, if its template prints tools."""
    routed_layers: tuple[int, ...] = ()
    tolerance: float = 5e-4


XML_CALL = "<tool_call>\n<function=look>\n<parameter=at>\nsky\n</parameter>\n</function>\n</tool_call><|im_end|>"
GEMMA_CALL = '<|tool_call>call:look{at:<|"|>sky<|"|>}<tool_call|><|tool_response>'
GLM_CALL = "</think><tool_call>look<arg_key>at</arg_key><arg_value>sky</arg_value></tool_call><|observation|>"
MISTRAL_CALL = '[TOOL_CALLS]look[ARGS]{"at": "sky"}</s>'
LLAMA_CALL = '<|python_start|><|python_end|>{"name": "look", "parameters": {"at": "sky"}}<|eot|>'
KIMI_CALL = (
    '<|tool_calls_section_begin|><|tool_call_begin|>functions.look:0<|tool_call_argument_begin|>{"at": "sky"}'
    "<|tool_call_end|><|tool_calls_section_end|><|im_end|>"
)
IMAGE, VISION = ("image",), ("image", "video")
FAMILIES = {
    "gemma3": Family(IMAGE, "nothing"),
    "gemma4": Family((*VISION, "audio"), call=GEMMA_CALL),
    "gemma4_moe": Family(VISION, call=GEMMA_CALL, routed_layers=(0, 1)),
    "glm4_5v": Family(VISION, call=GLM_CALL, routed_layers=(1, 2)),
    "internvl": Family(VISION),
    "internvl_chat": Family(VISION, tolerance=0.01),  # vLLM resizes its images with another library than its twin
    "kimi_k2": Family((), "text", KIMI_CALL, routed_layers=(1, 2)),
    "llama4": Family(IMAGE, "text", LLAMA_CALL, routed_layers=(0, 1, 2, 3)),
    "mistral3": Family(IMAGE, call=MISTRAL_CALL),
    "mistral_both": Family(IMAGE, call=MISTRAL_CALL),
    "mistral_only": Family((), "text", MISTRAL_CALL),
    "qwen2_5_vl": Family(VISION),
    "qwen3_5": Family(VISION, call="</think>\n\n" + XML_CALL, tolerance=0.15),
    "qwen3_5_moe": Family(VISION, call="</think>\n\n" + XML_CALL, routed_layers=(0, 1, 2, 3), tolerance=0.3),
}
SCHEMA = {"type": "object", "properties": {"at": {"type": "string", "description": "Where."}}, "required": ["at"]}
TOOLS = [{"type": "function", "function": {"name": "look", "description": "Looks.", "parameters": SCHEMA}}]
SAMPLING = {"max_tokens": 5, "seed": 0, "ignore_eos": True}


def film(seed):
    """Four frames that differ, so that their order matters."""
    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("libx264", rate=2, width=112, height=112)
        for pixels in np.random.default_rng(seed).integers(0, 256, (4, 7, 7, 3), dtype=np.uint8):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels.repeat(16, 0).repeat(16, 1))))
        container.mux(stream.encode())
    return file.getvalue()


A, B = media.image_part(media.noise_image(1, (112, 112))), media.image_part(media.noise_image(2, (168, 56)))
FILM, SOUND = media.video_part(film(3)), media.audio_part(media.audio())
MORE = media.user("And then?")
SYSTEM = {"role": "system", "content": "Be brief."}


def conversations(family):
    """The tails of each rollout, by what it shows."""
    yield "text", [[SYSTEM, media.user("Naïve 中文\n\n  text, 12345.")], MORE]
    if "image" in family.modalities:
        yield "an image first", [media.user(A, "What is it?"), MORE, media.user(B, "And this?")]
        yield "text between images", [media.user(A, "against", B, "Which?"), MORE]
        yield "adjacent images", [[SYSTEM, media.user(A, B, A, "Which?")], media.user(B, A), MORE]
        yield "an image after text turns", [MORE, media.user("See", B, "here.")]
    if "video" in family.modalities:
        yield "video", [media.user(FILM, "What happens?"), media.user(A, "And here?"), MORE]
    if "audio" in family.modalities:
        yield "audio", [media.user(SOUND, "What is said?"), media.user(A, FILM, "And here?"), MORE]


@pytest.fixture(scope="session")
def checkpoints():
    built = subprocess.run([ROOT / "scripts/build-engine", "--families"], capture_output=True, text=True)
    assert built.returncode == 0, built.stderr


@pytest.fixture(params=[pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in FAMILIES])
def name(request):
    return request.param


@pytest.fixture
def engine(name, checkpoints):
    with running(f"{name}_engine") as engine:
        yield engine


@asynccontextmanager
async def served(name, engine, folder):
    settings = {"trust_remote_code": "--trust-remote-code" in engine.flags}
    if name == "mistral_only":  # Mistral's library writes its template, and only the engine's environment has that
        program = f"import sys; sys.path += {sys.path!r}\n"  # for the service's own dependencies
        program += "from turnbridge.render import Renderer; print(Renderer.load(sys.argv[1]).chat_template, end='')"
        settings["chat_template"] = folder / "mistral.jinja"
        with settings["chat_template"].open("w") as file:
            subprocess.run([ENGINE_PYTHON, "-c", program, engine.model], stdout=file, cwd=ROOT / "service", check=True)
    async with service(engine.url, folder / "data", engine.model, **settings) as api:
        yield api


def files_of(tails):
    messages = [message for tail in tails for message in ([tail] if isinstance(tail, dict) else tail)]
    parts = [part for message in messages if isinstance(message["content"], list) for part in message["content"]]
    return [(part["type"][:-4], part[part["type"]]["url"]) for part in parts if part["type"] != "text"]


def assert_media(sample, tails):
    """The sample has the files in order, in disjoint ranges that hold all the embeddings, each of its own modality."""
    assert [(item["modality"], item["url"]) for item in sample["media"]] == files_of(tails)
    types, end = np.array(sample["mm_token_type_ids"] or [0]), 0
    for item in sample["media"]:
        assert end <= item["offset"] and not types[end : item["offset"]].any()
        end = item["offset"] + item["length"]
        assert set(types[item["offset"] : end]) - {0} == {1 + ["image", "video", "audio"].index(item["modality"])}
        assert all(sample["is_content"][item["offset"] : end])
    assert not types[end:].any()


def forcing(token_ids):
    """As a structural tag, since vLLM's other grammars allow no special token."""
    tokens = {"type": "sequence", "elements": [{"type": "token", "token": id} for id in token_ids]}
    return {"structured_outputs": {"structural_tag": json.dumps({"type": "structural_tag", "format": tokens})}}


async def siblings_and_a_fork(api, family):
    """These take the routing of a prompt's start from another turn, and do not ask the engine for it."""
    rollout, start = await api.create(sampling=SAMPLING), [A, B] * bool(family.modalities) + ["x, " * 150]
    for ending, count in (("one", 2), ("two", 1)):
        body = {"messages": [media.user(*start[:-1], start[-1] + ending)], "n": count}
        await api.call("POST", f"/rollouts/{rollout}/v1/chat/completions", body)
    return dict(zip(("a sibling", "its sibling", "a fork"), await api.samples(rollout), strict=True))


async def tool_loop(api, vllm, family):
    """The model calls a tool if it can, and gets a result with an image if it can."""
    renderer, tools = api.bridge.renderer, {"tools": TOOLS} if family.call else {}
    question, kwargs = [{"role": "user", "content": "Look up."}], {}
    if "llama4" in renderer.profile_names:  # or vLLM's chat route prints the question as a Python list
        question, kwargs = [SYSTEM, *question], {"tools_in_user_message": False}
    rollout = await api.create(sampling=SAMPLING, template_kwargs=kwargs, **tools)
    forced = {}
    if family.call:
        *ids, stop = renderer.encode(family.call)  # a grammar cannot name a stop token, and allows any at its end
        forced = forcing(ids) | {"max_tokens": 200, "ignore_eos": False, "logit_bias": {stop: 100}}
    first, id = await api.turn(rollout, None, question, **forced), "call_0"
    theirs = await vllm.chat_prompt(question, chat_template_kwargs=kwargs or None, tool_choice="none", **tools)
    assert prompt_of(first) == theirs
    if family.call:
        (call,) = first["message"]["tool_calls"]
        assert (call["function"], first["tool_call_errors"]) == ({"name": "look", "arguments": '{"at": "sky"}'}, [])
        id = call["id"]
    with_image = media.user("Clouds.", B, A) | {"role": "tool", "tool_call_id": id}
    if family.results != "media":
        with pytest.raises(Refused, match="unsupported_content"):
            await api.turn(rollout, first, [with_image])
    tail = {"media": with_image, "text": with_image | {"content": "Clouds."}, "nothing": MORE}[family.results]
    await api.turn(rollout, first, [tail])
    (sample,) = await api.samples(rollout)
    assert_media(sample, [tail])
    return sample


async def endangered_history(api, text):
    """The model samples tokens that vLLM would rewrite once the branch has an image. They must stay as they were."""
    encode, rollout, turns = api.bridge.renderer.encode, await api.create(sampling=SAMPLING), [None]
    ids = [id for piece in text for id in encode(piece)]
    forced = forcing(ids) | {"max_tokens": len(ids)}
    for tail, sampling in [(MORE, forced), (media.user(A, B, "These?"), {}), (MORE, forced), (MORE, {})]:
        turns.append(await api.turn(rollout, turns[-1], [tail], **sampling))
    turns.append(await api.streamed_turn(rollout, turns[-1], [media.user("Type <image>", B, "here.")]))
    (sample,) = await api.samples(rollout)
    assert turns[1]["token_ids"][-len(ids) :] == ids
    assert sample["token_ids"] == [id for turn in turns[1:] for id in turn["token_ids"]]
    assert_media(sample, [media.user(A, B, B)])
    (audit,) = (await api.call("POST", f"/rollouts/{rollout}/audit"))["samples"]
    assert audit["mismatch"] is None
    return sample


ENDANGERED = {
    "gemma3": ["\n\n", "a", "\n\n", "\n", "b", "\n", "\n\n", "\n\n", "\n\n"],
    "internvl_chat": ["!", "<image>", "!", "<video>"],
}


async def forward_pass(model, samples):
    twin = Path(model, "twin")
    command = [
        ENGINE_PYTHON,
        "-P",
        Path(__file__).with_name("family_forward_pass.py"),
        twin if twin.exists() else model,
    ]
    done = await asyncio.to_thread(subprocess.run, command, input=json.dumps(samples), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


async def test_a_family(name, engine, tmp_path):
    family, samples = FAMILIES[name], {}
    async with served(name, engine, tmp_path) as api, Vllm(engine.url) as vllm:
        renderer = api.bridge.renderer
        assert renderer.modalities == set(family.modalities)
        assert " ".join(renderer.engine_flags) in " ".join(engine.flags)  # which a child engine gets
        for case, tails in conversations(family):
            turns, samples[case] = await play(api, *tails, sampling=SAMPLING)
            first = tails[0] if isinstance(tails[0], list) else tails[:1]
            theirs = await vllm.chat_prompt(first)
            if name.startswith("gemma4") and first[0] is SYSTEM:
                # vLLM makes every text a list of parts, and this template prints a space after each system part.
                assert renderer.decode([theirs.pop(theirs.index(renderer.encode(".")[0]) + 1)]) == " "
            assert prompt_of(turns[0]) == theirs, case
            assert_media(samples[case], tails)
        samples["a tool loop"] = await tool_loop(api, vllm, family)
        samples |= await siblings_and_a_fork(api, family)
        if name in ENDANGERED:
            samples["endangered history"] = await endangered_history(api, ENDANGERED[name])
        banned = sorted(renderer.placeholder_ids)

    results = await forward_pass(engine.model, [sample | {"banned": banned} for sample in samples.values()])
    for (case, sample), result in zip(samples.items(), results, strict=True):
        gaps = np.abs(np.array(sample["logprobs"]) - result["logprobs"])[sample["mask"]]
        is_rounded = "bfloat16" in engine.flags  # so some experts differ, and with them single logprobs by over 1
        assert (np.median(gaps) if is_rounded else gaps.max()) < family.tolerance, case
        assert tuple(map(int, result["experts"])) == family.routed_layers
        assert bool(sample["routed_experts"]) == bool(family.routed_layers)
        if family.routed_layers:
            expected = np.zeros_like(rows := routing_of(sample))  # which a dense layer's rows stay
            for layer, experts in result["experts"].items():
                expected[:, int(layer)] = experts[:-1]
            assert (np.sort(rows) == np.sort(expected)).mean() >= (0.9 if is_rounded else 1), case
