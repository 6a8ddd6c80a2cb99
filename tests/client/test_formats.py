"""Each trainer's dict, held to the engine's own record by the rules that the trainer's source applies."""

import base64
import io
import itertools
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest
from PIL import Image

from tests.client.pictures import awkward_files
from tests.support import media
from tests.support.fake_engine import FakeEngine, Routing, logprobs, sampling_mask
from tests.support.real_engine import SMOLVLM
from tests.support.service import OMNI, service
from turnbridge.client import AsyncClient, FormatWarning, audio_part, user, video_part
from turnbridge.wire.tokens import WeightVersion

pytestmark = pytest.mark.filterwarnings("error::turnbridge.client.FormatWarning")


class Played:
    """The second of two branches: its first reply trains in the other, and its last is cut off."""

    async def play(self, start, engine):
        engine.options.sampling_masks = True
        engine.options.routing = Routing(3, 2, 512)
        rollout = await AsyncClient((await start()).url).create(sampling={"top_k": 9}, metadata={"task": 1})
        engine.script("shared reply", "other", "own reply", "cut off here")
        engine.set_weight_version("9")
        root = await rollout.turn(user("Look", awkward_files()["rotated transparent png"]))
        await rollout.turn("Other")
        await rollout.turn(user(media.image(format="jpeg"), "Again"), root, temperature=0.5)
        engine.set_weight_version("10")
        await rollout.turn("More", max_tokens=2)
        await rollout.finish(0.25)
        self.other, self.sample = await rollout.samples()

        shared, _, *own = engine.completed
        self.ids, self.split = own[-1].token_ids, len(shared.prompt)
        self.trained = [at for each in own for at in range(len(each.prompt), len(each.token_ids))]
        self.sampled = [*range(self.split, len(shared.token_ids)), *self.trained]
        positions = range(len(self.ids))
        self.mask = [int(at in self.trained) for at in positions]
        self.logprobs = [value * (at in self.sampled) for at, value in enumerate(logprobs(0, self.ids))]
        self.kept = [sampling_mask(at, self.ids[at]) if at in self.sampled else [] for at in positions]
        self.rows, self.media = engine.options.routing.rows(0, self.ids[:-1]), own[-1].media
        return self

    def has_the_images(self, images):
        return [image.size for image in images] == [(64, 96), (64, 64)] and all(
            np.array_equal(*pair) for pair in zip(images, self.sample.images(), strict=True)
        )


@pytest.fixture
async def played(start, engine):
    return await Played().play(start, engine)


def as_prime_rl_loads(ref):
    header, _, data = ref["url"].partition(",")
    assert header.startswith("data:image/") and header.endswith(";base64")
    return Image.open(io.BytesIO(base64.b64decode(data, validate=True))).convert("RGB")


def test_prime_rl(played):
    with pytest.warns(FormatWarning, match="no field for weight versions"):
        fields, size = played.sample.to_prime_rl("colours", advantage=-2), len(played.ids)
    assert fields["advantages"] == [-2.0 * trains for trains in played.mask]
    assert (fields["token_ids"], fields["mask"], fields["logprobs"]) == (played.ids, played.mask, played.logprobs)
    assert [at for at in range(size) if fields["temperatures"][at] != 1] == played.trained[:-2]
    assert (fields["env_name"], fields["trace_id"]) == ("colours", played.sample.rollout)

    packed = fields["routed_experts"]
    rows = np.frombuffer(packed["data"], packed["dtype"]).reshape(packed["shape"])
    assert rows.dtype == np.uint16 and np.array_equal(rows, [*played.rows, played.rows[-1]])
    assert len(played.sample.routed_experts.array) == size - 1

    ids, counts = (np.frombuffer(fields["sampling_mask"][key], np.int32) for key in ("ids", "counts"))
    assert [piece.tolist() for piece in np.split(ids, counts.cumsum()[:-1])] == played.kept

    refs = fields["mm_refs"]["images"]
    assert [(ref["offset"], ref["length"]) for ref in refs] == [(item.offset, item.length) for item in played.media]
    assert fields["mm_token_type_ids"] == [
        any(0 <= at - item.offset < item.length for item in played.media) for at in range(size)
    ]
    assert played.has_the_images([as_prime_rl_loads(ref) for ref in refs])
    assert refs[1]["url"] == played.sample.media[1].url  # a plain file is not encoded again


def prime_rl_types(*optional):
    """A stand-in for the module of a revision whose `TrainingSample` has these fields beside those that all have."""
    always = ["token_ids", "mask", "logprobs", "temperatures", "env_name"]
    shapes = {
        "TrainingSample": always + [(name, object, None) for name in ("advantages", "routed_experts", *optional)],
        "MMRefs": ["images"],
        "MMImageRef": ["url", "offset", "length"],
        "RoutedExperts": ["data", "shape", "dtype"],
        "SamplingMask": ["ids", "counts"],
    }
    return SimpleNamespace(**{name: msgspec.defstruct(name, fields) for name, fields in shapes.items()})


def test_prime_rl_builds_for_a_revision_that_has_the_fields(played):
    types, per_token = prime_rl_types("mm_refs", "mm_token_type_ids", "sampling_mask", "trace_id"), played.ids
    played.sample.weight_versions.clear()
    fields = played.sample.to_prime_rl(advantage=per_token)
    built = fields.build(types)
    assert built.advantages == np.multiply(per_token, played.mask).tolist()
    assert [ref.offset for ref in built.mm_refs.images] == [item.offset for item in played.media]
    assert (built.routed_experts.shape[0], built.trace_id) == (len(played.ids), played.sample.rollout)
    assert built.sampling_mask.ids == played.sample.sampling_mask.ids.tobytes()
    with pytest.raises(ValueError, match="needs mm_refs and sampling_mask"):
        fields.build(prime_rl_types("mm_token_type_ids"))
    with pytest.raises(ValueError, match="advantage="):
        played.sample.to_prime_rl().build(types)


def test_verl(played):
    fields, split = played.sample.to_verl(), played.split
    assert np.array_equal(fields.pop("routed_experts"), played.rows)
    assert played.has_the_images(fields.pop("multi_modal_data")["images"])
    assert fields == {
        "prompt_ids": played.ids[:split],
        "response_ids": played.ids[split:],
        "response_mask": played.mask[split:],
        "response_logprobs": played.logprobs[split:],
        "reward_score": 0.25,
        "num_turns": 6,
        "metrics": {},
        "extra_fields": {
            "reward_extra_info": {},
            "weight_versions": ["9", "9", "10"],
            "min_global_steps": 9,
            "max_global_steps": 10,
        },
    }


def test_verl_gets_step_numbers_or_a_warning(played):
    def steps(*versions):
        spans = [WeightVersion(version, 0, 1) for version in versions]
        extra = msgspec.structs.replace(played.sample, weight_versions=spans).to_verl()["extra_fields"]
        assert extra["weight_versions"] == list(versions)
        return extra.get("min_global_steps"), extra.get("max_global_steps")

    assert (steps("default"), steps("default", "1"), steps("3", "3-5")) == ((0, 0), (0, 1), (3, 5))
    for versions in ((), ("1", "best")):
        with pytest.warns(FormatWarning, match="not step numbers"):
            assert steps(*versions) == (None, None)


def test_slime(played):
    fields, split = played.sample.to_slime(process=lambda media: {"pixels": media["images"]}), played.split
    assert played.has_the_images(fields.pop("multimodal_train_inputs")["pixels"])
    with pytest.warns(FormatWarning, match="without the media"):
        other = played.other.to_slime()
    stranger = msgspec.structs.replace(played.other, rollout="r0_another").to_slime(process=dict)
    assert fields.pop("rollout_id") == other["rollout_id"] != stranger["rollout_id"]
    rows, ids, offsets = (
        fields.pop(f"rollout_{key}") for key in ("routed_experts", "top_p_token_ids", "top_p_token_offsets")
    )
    assert rows.dtype == np.int32 and np.array_equal(rows, played.rows)
    assert [ids[first:end] for first, end in itertools.pairwise(offsets)] == played.kept[split:]
    assert played.has_the_images(fields.pop("multimodal_inputs")["images"])
    assert fields == {
        "tokens": played.ids,
        "response_length": len(played.ids) - split,
        "loss_mask": played.mask[split:],
        "rollout_log_probs": played.logprobs[split:],
        "weight_versions": ["9", "9", "10"],
        "reward": 0.25,
        "status": "truncated",
        "metadata": {"task": 1},
    }
    assert other["status"] == "completed"


def test_trl(played):
    with pytest.warns(FormatWarning, match="without its images, routing, sampling mask, weight versions"):
        fields, split = played.sample.to_trl(), played.split
    assert played.has_the_images(fields.pop("images"))
    assert fields == {
        "prompt_ids": played.ids[:split],
        "completion_ids": played.ids[split:],
        "logprobs": played.logprobs[split:],
        "env_mask": played.mask[split:],
        "reward": 0.25,
    }


async def one_sample(url, *content):
    rollout = await AsyncClient(url).create()
    await rollout.turn(user(*content))
    return (await rollout.samples())[0]


async def test_text_on_a_dense_model(start, engine):
    engine.options.routing = None
    sample = await one_sample((await start()).url, "Hi")
    prime, verl, slime = sample.to_prime_rl(), sample.to_verl(), sample.to_slime()
    assert [prime[key] for key in ("mm_refs", "mm_token_type_ids", "routed_experts", "sampling_mask")] == [None] * 4
    assert (verl["routed_experts"], verl["multi_modal_data"], verl["extra_fields"]["max_global_steps"]) == (None, {}, 0)
    assert [*prime] == ["token_ids", "mask", "logprobs", "temperatures", "env_name"]
    assert sample.to_prime_rl(advantage=1).build(prime_rl_types()).token_ids == prime["token_ids"]
    assert (slime["rollout_routed_experts"], slime["multimodal_inputs"], sample.to_trl()["images"]) == (None, None, [])


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
async def test_prime_rl_decodes_every_file_to_the_samplers_pixels(api):
    sample = await one_sample(api.url, *awkward_files().values())
    for ref, image in zip(sample.to_prime_rl()["mm_refs"]["images"], sample.images(), strict=True):
        assert np.array_equal(as_prime_rl_loads(ref), image)


async def test_prime_rl_gets_the_image_tokens_without_their_wrapper(tmp_path):
    async with FakeEngine(SMOLVLM, wrap_images=True) as engine, service(engine.url, tmp_path, SMOLVLM) as api:
        sample = await one_sample(api.url, "Look", media.image())
    (ref,), (run,) = sample.to_prime_rl()["mm_refs"]["images"], sample.mm_token_type_ids.nonzero()
    assert (ref["offset"], ref["length"]) == (run[0], len(run)) and len(run) < sample.media[0].length
    sample.mm_token_type_ids[run[1]] = 0
    with pytest.raises(ValueError, match="tiles"):
        sample.to_prime_rl()


async def test_audio_and_video_are_decoded_by_the_caller_or_refused(tmp_path):
    audio, video = media.audio(), media.video()
    async with FakeEngine(OMNI) as engine, service(engine.url, tmp_path, OMNI) as api:
        both = await one_sample(api.url, audio_part(audio), video_part(video))
        silent = await one_sample(api.url, video_part(video))
    assert both.to_verl(audio=len, video=bytes)["multi_modal_data"] == {"audios": [len(audio)], "videos": [video]}
    assert silent.to_slime(video=len, process=dict)["multimodal_inputs"] == {"videos": [len(video)]}
    for convert in (both.to_prime_rl, both.to_verl, both.to_slime, both.to_trl):
        with pytest.raises(ValueError, match="has audio"):
            convert()
    with pytest.raises(ValueError, match=r"to_slime\(video="):
        silent.to_slime()
