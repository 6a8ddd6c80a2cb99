"""A vllm-omni plug-in that adds speech to `/inference/v1/generate`. turnbridge's docs/speech.md describes it.

This file is the program and the pipeline, `routes.py` the HTTP, `talker.py` what the talker takes and gives.
"""

import dataclasses
import os
import sys

NAME = "turnbridge_speech"
_DROPPED = ("--enable-return-routed-experts", "--max-model-len=auto")
"""turnbridge gives its child these. vllm-omni refuses the first, and the second would override each stage's own."""


def main() -> None:
    """`vllm-omni`, with the plug-in switched on and the flags that it needs."""
    # vLLM loads an endpoint plug-in only if this variable names it, and then loads no plug-in that it does not name.
    names = [os.environ.get("VLLM_PLUGINS"), "vllm_omni_register_models", NAME]
    os.environ["VLLM_PLUGINS"] = ",".join(filter(None, names))
    sys.argv += ["--omni", "--enable-scale-out", "--logprobs-mode", "processed_logprobs"]
    sys.argv = [argument for argument in sys.argv if argument not in _DROPPED]

    from vllm_omni.entrypoints.cli.main import main as serve

    serve()


def register_pipeline() -> None:
    """Qwen3-Omni's own pipeline, with the talker's tokens kept as an output. Otherwise only the waveform is."""
    if NAME not in os.environ.get("VLLM_PLUGINS", "").split(","):
        return  # being installed must not change a plain `vllm-omni serve`

    from vllm_omni.config import pipeline_registry
    from vllm_omni.model_executor.models.qwen3_omni.pipeline import QWEN3_OMNI_PIPELINE as STOCK

    thinker, talker, code2wav = STOCK.stages
    talker = dataclasses.replace(talker, final_output=True, final_output_type="latent")
    pipeline_registry.register_pipeline(dataclasses.replace(STOCK, stages=(thinker, talker, code2wav)))
