"""A stand-in for the config class that the original InternVL brings."""

from transformers import PreTrainedConfig, Qwen2Config


class InternVLChatConfig(PreTrainedConfig):
    model_type = "internvl_chat"

    def __init__(self, llm_config=None, vision_config=None, **fields):
        self.llm_config = Qwen2Config(**llm_config or {})
        self.vision_config = PreTrainedConfig(**vision_config or {})
        super().__init__(**fields)
