"""Chat messages to logical tokens, and sampled tokens back to a message. The model's own template is the truth."""

import logging
import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from turnbridge.render.renderer import Renderer
    from turnbridge.render.reply.parser import ReplyParser

__all__ = ["Renderer", "ReplyParser"]

# One text is encoded at a time, so handing it to a pool of threads only costs CPU.
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
os.environ.setdefault("FASTOKENS_BPE_THREADS", "1")

# The service has no torch by design, and makes no model, so these notices would only mislead.
logging.getLogger("transformers").addFilter(lambda record: "PyTorch was not found" not in record.getMessage())
logging.getLogger("transformers.configuration_utils").addFilter(
    lambda record: "to instantiate a model" not in record.getMessage()
)
logging.getLogger("transformers.modeling_rope_utils").setLevel(logging.ERROR)  # of a config that is newer than it


def __getattr__(name: str) -> Any:
    """Import transformers on first use only: `turnbridge.render.types` has no need of it."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("turnbridge.render.renderer"), name)
