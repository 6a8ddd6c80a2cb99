"""What a trainer computes from a spoken sample of Qwen3-Omni. It runs in the speech engine's environment.

usage: forward_pass.py MODEL < sample.json > result.json

The result has the thinker's logprobs, and for each spoken turn the talker's logprobs and the waveform. It also has the
talker's logprobs under three mistakes, which show that the comparison can fail.
"""

import base64
import functools
import io
import itertools
import json
import sys

import soundfile
import torch
from PIL import Image
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoProcessor, Qwen3OmniMoeForConditionalGeneration

HEADER_LENGTH = 3  # <|im_start|>assistant\n


def media_inputs(processor, sample):
    """Each recording gets its features alone, as it did in the engine."""
    files = {"image": [], "audio": []}
    for item in sample["media"]:
        files[item["modality"]].append(io.BytesIO(base64.b64decode(item["url"].partition(",")[2])))
    sounds = [soundfile.read(file, dtype="float32")[0] for file in files["audio"]]
    features = [processor(text="<|audio_pad|>", audio=[sound], return_tensors="pt") for sound in sounds]
    audio = {
        name: pad_sequence([each[name][0].movedim(-1, 0) for each in features], batch_first=True).movedim(1, -1)
        for name in ("input_features", "feature_attention_mask")
    }
    return audio | dict(processor.image_processor([*map(Image.open, files["image"])], return_tensors="pt"))


def talker_inputs(model, tokens, hidden_states, span, codes, voice):
    """The talker hears every user message so far. Then it reads the reply, one token for each frame that it makes."""
    config, talker = model.config, model.talker
    embedded, hidden = hidden_states[0], hidden_states[config.talker_config.accept_hidden_layer]
    thinker = config.thinker_config
    is_media = torch.isin(
        tokens, torch.tensor([thinker.audio_token_id, thinker.image_token_id, thinker.video_token_id])
    )
    header = span["first_sampled"] - HEADER_LENGTH
    starts = (tokens[0, : header + 1] == config.im_start_token_id).nonzero()[:, 0].tolist()
    users = [(start, end) for start, end in itertools.pairwise(starts) if tokens[0, start + 1] == config.user_token_id]
    heard = [model._get_talker_user_parts(start, end, is_media, hidden, embedded) for start, end in users]

    special = torch.tensor([[config.tts_bos_token_id, config.tts_eos_token_id, config.tts_pad_token_id]])
    bos, eos, pad = talker.text_projection(model.thinker.get_input_embeddings()(special)).chunk(3, 1)
    speaker = config.talker_config.speaker_id[voice]
    # No forward pass follows the reply's last token, so the talker never reads it.
    head, head_ids, text = model._get_talker_assistant_parts(header, span["end"] - 1, speaker, embedded, pad, bos, eos)
    text = torch.cat([text, pad.expand(1, len(codes), -1)], 1)[:, : len(codes)]
    tables = [talker.get_input_embeddings(), *talker.code_predictor.get_input_embeddings()]
    frames = sum(table(column) for table, column in zip(tables, codes.T, strict=True))
    ids = [*(tokens[:, start:end] for start, end in users), head_ids, head_ids[:, :1].expand(1, len(codes))]
    return torch.cat([*heard, head, frames + text], 1), torch.cat(ids, 1)


def talker_logprobs(model, inputs, speech, positions=None):
    """vllm-omni numbers the talker's positions 0, 1, 2, ... even across images."""
    config, sampling, ids = model.config, speech["sampling"], torch.tensor(speech["token_ids"])
    positions = torch.arange(inputs.shape[1]).expand(3, 1, -1) if positions is None else positions
    logits = model.talker(inputs_embeds=inputs, position_ids=positions).logits[0, -len(ids) :]
    stop = config.talker_config.codec_eos_token_id
    is_banned = torch.arange(logits.shape[1]) >= config.code2wav_config.codebook_size
    is_banned[stop] = False
    logits[:, is_banned] = logits[: sampling.get("min_tokens", 0), stop] = -torch.inf
    return (logits / sampling["temperature"]).log_softmax(-1).gather(1, ids[:, None])[:, 0].tolist()


def main(folder):
    sample, processor = json.load(sys.stdin), AutoProcessor.from_pretrained(folder)
    model = Qwen3OmniMoeForConditionalGeneration.from_pretrained(folder, dtype=torch.float32)
    tokens, media = torch.tensor([sample["token_ids"]]), media_inputs(processor, sample)
    output = model.thinker(input_ids=tokens, attention_mask=torch.ones_like(tokens), output_hidden_states=True, **media)
    logits = output.logits[0, :-1] / torch.tensor(sample["temperatures"][1:])[:, None]
    thinker = -torch.nn.functional.cross_entropy(logits, tokens[0, 1:], reduction="none")

    spans, spoken = {span["id"]: span for span in sample["turn_spans"]}, []
    for speech in sample["speech"]:
        span, codes = spans[speech["turn"]], torch.tensor(speech["codes"])
        inputs_for = functools.partial(talker_inputs, model, tokens, output.hidden_states)
        inputs, ids = inputs_for(span, codes, speech["voice"])
        lengths = media["feature_attention_mask"].sum(1)
        m_rope, _ = model.thinker.get_rope_index(
            ids, media["image_grid_thw"], None, torch.ones_like(ids), False, lengths
        )
        other_voice, _ = inputs_for(span, codes, "ethan")
        other_text, _ = inputs_for(span | {"end": span["end"] - 1}, codes, speech["voice"])
        spoken.append(
            {
                "logprobs": talker_logprobs(model, inputs, speech),
                "waveform": model.code2wav(codes.T[None]).flatten().tolist(),
                "with_m_rope": talker_logprobs(model, inputs, speech, m_rope),
                "with_other_voice": talker_logprobs(model, other_voice, speech),
                "with_a_word_lost": talker_logprobs(model, other_text, speech),
            }
        )
    json.dump({"logprobs": [0.0, *thinker.tolist()], "speech": spoken}, sys.stdout)


if __name__ == "__main__":
    with torch.inference_mode():
        main(*sys.argv[1:])
