from typing import Literal

import msgspec

from tests.support.fake_engine.values import Routing


class Options(msgspec.Struct, forbid_unknown_fields=True):
    """How the fake behaves. Each is read on every request, so a test may change it between turns."""

    # Which server to answer as. An old prime-rl ignores `content_parts`.
    shape: Literal["stock", "0.29", "0.32", "rust", "prime-rl", "old-prime-rl"] = "stock"
    served_model_name: str | None = None
    adapters: list[str] = []
    api_key: str | None = None
    max_model_len: int = 32768
    ranks: int = 1
    api_servers: int = 1  # each has its own media cache, and a connection stays with one
    weight_routes: bool = True
    health_delay: float = 0.0
    logprobs_mode: Literal["processed_logprobs", "raw_logprobs"] = "processed_logprobs"
    routing: Routing | None = Routing()
    sampling_masks: bool = False
    max_stop_strings: int = 4
    stages: int = 1  # vllm-omni runs Qwen3-Omni in 3
    speaks: bool = False  # as vllm-omni does with the speech plug-in

    media_tokens: int | None = None  # embeddings for each item; by default 2 to 9, by the file's bytes
    wrap_images: bool = False  # put other tokens around an image's, inside its range, as SmolVLM always does
    decode_media: bool = False  # refuse files that do not decode
    max_decode_bytes: int = 715_827_880  # of the images that come with their data, at 4 bytes a pixel
    max_media: int = 999  # of one modality in a prompt

    seed: int = 0
    reply_tokens: int = 8  # the length of an unscripted reply, with its stop token
    stop_token_id: int | None = None  # what ends a reply; by default the checkpoint's first
    obey_bad_words: bool = True

    request_delay: float = 0.0  # seconds before the first token
    token_delay: float = 0.0
    tokens_per_chunk: int = 1
    record: bool = True
