"""A stand-in for the config class that Kimi K2 brings."""

from transformers import DeepseekV3Config


class KimiConfig(DeepseekV3Config):
    model_type = "kimi_k2"
