# The tiny checkpoint's three stages on a CPU: the thinker, the talker and code2wav.
async_chunk: true
connectors:
  shm:
    name: SharedMemoryConnector
    extra: {initial_codec_chunk_frames: 4, codec_chunk_frames: 25, codec_left_context_frames: 25}
stages:
  - &stage
    stage_id: 0
    max_model_len: 4096
    max_num_batched_tokens: 4096
    max_num_seqs: 32
    kv_cache_memory_bytes: 67108864
    enforce_eager: true
    moe_backend: auto
    async_scheduling: false
    enable_prefix_caching: false
    default_sampling_params: {temperature: 1.0, max_tokens: 8}
  - <<: *stage
    stage_id: 1
    max_model_len: 1024
    input_connectors: {from_stage_0: shm}
    # Random weights seldom stop. The rest is as in vllm-omni's own deploy file, and the plug-in must ignore it.
    default_sampling_params: {max_tokens: 13, seed: 42, temperature: 0.9, top_k: 50, repetition_penalty: 1.05}
  - <<: *stage
    stage_id: 2
    max_model_len: 32768
    max_num_batched_tokens: 32768
    enable_chunked_prefill: false
    input_connectors: {from_stage_1: shm}
    default_sampling_params: {temperature: 0.0, max_tokens: 32768}
