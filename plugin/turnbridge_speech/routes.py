"""vLLM's own token route, run on the thinker's output, with the talker's added to its reply."""

import copy
import json
from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import cache
from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from vllm.entrypoints.scale_out.token_in_token_out.protocol import GenerateRequest
from vllm.entrypoints.serve.engine.protocol import ErrorResponse
from vllm.entrypoints.serve.utils.api_utils import load_aware_call, validate_json_request, with_cancellation
from vllm.sampling_params import SamplingParams

from turnbridge_speech import NAME
from turnbridge_speech.talker import SpeechRequest, Talker, Unspeakable

_talker_of = cache(Talker)


class SpokenRequest(GenerateRequest):  # type: ignore[misc]
    speech: SpeechRequest | None = None


class _Stages:
    """Stands in for the engine in vLLM's handler, for one request. The handler sees only the thinker."""

    def __init__(self, engine: Any, asked: SpeechRequest | None) -> None:
        self.speech: dict[str, Any] | None = None
        """Set just before the thinker's last output is given out."""
        self._engine = engine
        self._asked = asked

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def generate(self, prompt: dict[str, Any], params: SamplingParams, request_id: str, **options: Any) -> Any:
        """It refuses before any stream begins, so that a refusal is a plain HTTP error."""
        if self._asked is None:
            return self._engine.generate(prompt, params, request_id, output_modalities=["text"], **options)
        talker = _talker_of(self._engine)
        talker.check_thinker(prompt["prompt_token_ids"], params)
        outputs = self._engine.generate(
            prompt | {"additional_information": {"speaker": [talker.voice(self._asked.voice)]}},
            request_id=request_id,
            sampling_params_list=[params, *talker.stage_params(self._asked.sampling_params)],
            output_modalities=["text", "latent", "audio"],
            **options,
        )
        return self._spoken(outputs, talker)

    async def _spoken(self, outputs: AsyncGenerator[Any], talker: Talker) -> AsyncGenerator[Any]:
        """The thinker's outputs. Its last waits for the speech, and says `abort` if any stage was aborted."""
        last: dict[str, Any] = {}
        async with aclosing(outputs):
            async for output in outputs:
                reason = output.outputs[0].finish_reason
                if output.final_output_type == "text" and reason is None:
                    yield output
                    continue
                last[output.final_output_type] = output
                if reason in ("abort", "error") and "text" in last:
                    break
        thinker = last["text"]
        reasons = {output.outputs[0].finish_reason for output in last.values()}
        if failure := next((reason for reason in ("error", "abort") if reason in reasons), None):
            thinker.outputs[0].finish_reason = failure
        else:
            self.speech = talker.reply(last["latent"], last["audio"])
        yield thinker


async def _events(events: AsyncGenerator[str], stages: _Stages) -> AsyncGenerator[str]:
    """The speech goes into the event that has the finish reason."""
    async with aclosing(events):
        async for event in events:
            if stages.speech:
                chunk = json.loads(event.removeprefix("data: ")) | {"speech": stages.speech}
                event, stages.speech = f"data: {json.dumps(chunk, separators=(',', ':'))}\n\n", None
            yield event


@with_cancellation  # type: ignore[untyped-decorator]
@load_aware_call  # type: ignore[untyped-decorator]
async def generate(request: SpokenRequest, raw_request: Request) -> Response:
    handler = copy.copy(raw_request.app.state.serving_tokens)
    handler.engine_client = stages = _Stages(handler.engine_client, request.speech)
    try:
        reply = await handler.serve_tokens(request, raw_request)
    except Unspeakable as refusal:
        reply = handler.create_error_response(str(refusal), param="speech")
    if isinstance(reply, ErrorResponse):
        return JSONResponse(reply.model_dump(), reply.error.code)
    if request.stream:
        return StreamingResponse(_events(reply, stages), media_type="text/event-stream")
    return JSONResponse(reply.model_dump() | ({"speech": stages.speech} if stages.speech else {}))


async def describe_talker(raw_request: Request) -> Response:
    return JSONResponse(_talker_of(raw_request.app.state.serving_tokens.engine_client).describe())


class SpeechRoutes:
    """vLLM's `EndpointPlugin`. Both routes are under `/inference`, which `--api-key` guards."""

    name = NAME
    required_tasks = None

    def attach_router(self, app: FastAPI) -> None:
        app.post("/inference/v1/generate", dependencies=[Depends(validate_json_request)])(generate)
        app.get("/inference/v1/talker")(describe_talker)

    async def init_state(self, engine_client: object, state: object, args: object) -> None:
        """vllm-omni never calls this."""
