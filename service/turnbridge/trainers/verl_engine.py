"""verl's server manager behind vLLM's token route, and a whole service in front of that, inside one of verl's workers.

verl owns its engines, and their vLLM is too old for the service to call. With this adapter the service is unchanged: it
renders, matches histories, checks and stores as always. One thing is weaker. verl does not return the expanded prompt,
so the adapter reports the expansion of verl's own processor in its place.

Nothing here imports verl. `verl.py` supplies the few things that are needed of it, as a `Backend`.
"""

import asyncio
import contextvars
import hmac
import io
import logging
import secrets
import threading
from collections import OrderedDict
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Mapping
from concurrent.futures import Future
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from typing import Any

import msgspec
import numpy as np
import pybase64
from aiohttp import web
from aiohttp.typedefs import Handler
from msgspec import Struct, field
from PIL import Image

from turnbridge.api.server import listening
from turnbridge.client import AsyncClient
from turnbridge.client.images import as_sampled
from turnbridge.engine.protocol import GENERATE, UNNAMED
from turnbridge.render import Renderer
from turnbridge.service import Service, load_renderer
from turnbridge.settings import Settings
from turnbridge.turn.completion import completed_stop
from turnbridge.wire.events import event
from turnbridge.wire.sampling import Sampling

log = logging.getLogger(__name__)

Json = dict[str, Any]

_CACHED_PIXELS = 2**28  # 1 GiB, since Pillow keeps 4 bytes for each


class Backend(Struct, frozen=True, kw_only=True):
    model: str
    generate: Callable[..., Coroutine[Any, Any, Any]]
    """Takes the arguments of `LLMServerClient.generate`, and returns a `TokenOutput`."""
    expand: Callable[[str, Image.Image], list[int]]
    """The tokens that verl's processor puts in place of this placeholder, for this image."""
    eos_token_id: int | None
    prompt_length: int
    response_length: int
    context_length: int


class Playing(Struct):
    """An episode under way."""

    request_id: str
    """verl sends all calls with one id to one server, for its prefix cache."""
    priority: int = 0
    context: contextvars.Context = field(default_factory=contextvars.copy_context)
    """verl's tracing reads the step and the sample from context variables."""
    first_prompts: list[list[int]] = []
    """The expanded prompts that extend no earlier one. verl calls all that follows such a prompt the response."""
    seconds: float = 0.0
    """The time spent in verl's `generate`."""


class _Part(Struct):
    type: str
    uuid: str
    url: str | None = None


class _Request(Struct):
    model: str
    token_ids: list[int]
    sampling_params: Json
    content_parts: list[_Part] = []
    stream: bool = False


class _Picture(Struct, frozen=True):
    image: Image.Image
    token_ids: list[int]


class VerlEngine:
    """The routes of vLLM that the service calls. A `ValueError` in one of them becomes a 400, as in vLLM."""

    def __init__(self, backend: Backend, renderer: Renderer) -> None:
        self.key = secrets.token_urlsafe()
        self.playing: dict[str, Playing] = {}
        """By rollout id."""
        self._backend, self._renderer = backend, renderer
        self._pictures: OrderedDict[str, _Picture] = OrderedDict()
        self._num_pixels = 0

    @asynccontextmanager
    async def listening(self) -> AsyncIterator[str]:
        """Yields its URL."""
        app = web.Application(middlewares=[self._guard], client_max_size=2**31)
        app.add_routes([web.get("/health", self._health), web.get("/v1/models", self._models)])
        app.add_routes([web.post("/tokenize", self._tokenize), web.post(GENERATE, self._generate)])
        runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=1)
        await runner.setup()
        try:
            await web.TCPSite(runner, "127.0.0.1", 0, backlog=4096).start()
            yield f"http://127.0.0.1:{runner.addresses[0][1]}"
        finally:
            await runner.cleanup()

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        offered = request.headers.get("Authorization", "").encode(errors="replace")
        if not hmac.compare_digest(offered, f"Bearer {self.key}".encode()):
            return _error(401, "Unauthorized")
        try:
            return await handler(request)
        except web.HTTPException:
            raise
        except ValueError as error:  # Ray raises the server's own ValueError as one, with the cause in its last line
            return _error(400, str(error).strip().rpartition("\n")[2])
        except Exception as error:
            log.exception("verl's generate failed")
            return _error(500, f"{type(error).__name__}: {str(error)[-300:]}")

    async def _health(self, request: web.Request) -> web.Response:
        return web.Response()

    async def _models(self, request: web.Request) -> web.Response:
        return web.json_response({"data": [{"id": self._backend.model, "max_model_len": self._backend.context_length}]})

    async def _tokenize(self, request: web.Request) -> web.Response:
        """The service and verl's engines load one tokenizer, so there is no second one to ask."""
        return web.json_response({"tokens": self._renderer.encode((await request.json())["prompt"])})

    async def _generate(self, request: web.Request) -> web.Response:
        backend, asked = self._backend, msgspec.json.decode(await request.read(), type=_Request)
        if asked.model != backend.model:
            return _error(404, "verl chooses the LoRA itself.")
        first_row = asked.sampling_params.get("routed_experts_prompt_start")
        sampling = _read_sampling(asked.sampling_params)
        pictures, prompt, ranges = await self._expand(asked)
        playing = await self._playing_for(request.headers.get("X-Session-ID"))
        max_tokens = min(self._room(playing, prompt), sampling.max_tokens or backend.context_length)

        began = asyncio.get_running_loop().time()
        call = backend.generate(
            playing.request_id,
            prompt_ids=asked.token_ids,  # vLLM wants one placeholder for each image, and expands them itself
            sampling_params=vllm_params(sampling, max_tokens),
            image_data=[picture.image for picture in pictures] or None,
            priority=playing.priority,
        )
        output = await asyncio.create_task(call, context=playing.context.copy())
        playing.seconds += asyncio.get_running_loop().time() - began

        reply = {
            "prompt_token_ids": prompt,
            "mm_placeholders": {"image": ranges},
            "choices": [self._choice(output, sampling, max_tokens, first_row)],
            "usage": {"prompt_tokens_details": {"cached_tokens": output.extra_fields.get("num_cached_tokens")}},
        }
        if asked.stream:  # verl does not stream, so the whole reply is one event
            return web.Response(body=event(reply) + event(b"[DONE]"), content_type="text/event-stream")
        return web.Response(body=msgspec.json.encode(reply), content_type="application/json")

    async def _playing_for(self, rollout_id: str | None) -> Playing:
        """A call outside any episode, such as the service's probe, waits for one: verl's engines sleep in between."""
        while not self.playing:
            await asyncio.sleep(0.05)
        return self.playing.get(rollout_id or "") or Playing(rollout_id or secrets.token_hex(16))

    # The prompt

    async def _expand(self, asked: _Request) -> tuple[list[_Picture], list[int], list[Json]]:
        """The images, the expanded prompt, and each image's range in it."""
        if any(part.type != "image_url" for part in asked.content_parts):
            raise ValueError("Under verl, turnbridge takes text and images only.")
        places = [at for at, id in enumerate(asked.token_ids) if id in self._renderer.placeholder_ids]
        pictures, prompt, ranges, end = [], [], [], 0
        for part, at in zip(asked.content_parts, places, strict=True):
            picture = await self._picture(part, asked.token_ids[at])
            prompt += asked.token_ids[end:at]
            ranges.append({"offset": len(prompt), "length": len(picture.token_ids)})
            prompt += picture.token_ids
            pictures.append(picture)
            end = at + 1
        return pictures, prompt + asked.token_ids[end:], ranges

    async def _picture(self, part: _Part, placeholder: int) -> _Picture:
        """Each file is decoded and measured once. The service sends its data again if it has left the cache."""
        if part.uuid not in self._pictures:
            if part.url is None:
                raise ValueError("Cache miss for an image whose data is not provided.")
            picture = await asyncio.to_thread(self._load, part.url, placeholder)
            if self._pictures.setdefault(part.uuid, picture) is picture:  # another call may have loaded it meanwhile
                self._num_pixels += picture.image.width * picture.image.height
        self._pictures.move_to_end(part.uuid)
        while self._num_pixels > _CACHED_PIXELS and len(self._pictures) > 1:
            oldest = self._pictures.popitem(last=False)[1].image
            self._num_pixels -= oldest.width * oldest.height
        return self._pictures[part.uuid]

    def _load(self, url: str, placeholder: int) -> _Picture:
        try:
            image = as_sampled(Image.open(io.BytesIO(pybase64.b64decode(url.partition(",")[2]))))
        except OSError as error:
            raise ValueError(f"The image cannot be decoded: {error}") from error
        return _Picture(image, self._backend.expand(self._renderer.decode([placeholder]), image))

    def _room(self, playing: Playing, prompt: list[int]) -> int:
        """How many tokens may be sampled, so that the branch fits verl's lengths and never has to be cut."""
        backend = self._backend
        starts = [len(first) for first in playing.first_prompts if prompt[: len(first)] == first]
        response_start = min([*starts, len(prompt), backend.prompt_length])
        limit = min(response_start + backend.response_length, backend.context_length)
        if len(prompt) >= limit:
            raise ValueError(
                f"Under verl's prompt and response lengths, this branch's maximum context length is {limit} tokens, "
                f"and the prompt has {len(prompt)}."
            )
        if not starts:
            playing.first_prompts.append(prompt)
        return limit - len(prompt)

    # The reply

    def _choice(self, output: Any, sampling: Sampling, max_tokens: int, first_row: int | None) -> Json:
        ids, rows = list(output.token_ids), output.routed_experts
        finish_reason, stop_reason = self._ending(output.stop_reason, ids, sampling, max_tokens)
        lacks_routing = first_row is not None and rows is None
        if not ids or (finish_reason == "abort" and lacks_routing):  # the service then samples those tokens again
            return {"finish_reason": finish_reason}
        logprobs = zip(ids, output.log_probs or (), strict=False)  # the service refuses a reply that lacks some
        return {
            "token_ids": ids,
            "logprobs": {"content": [{"token_id": id, "logprob": logprob} for id, logprob in logprobs]},
            "finish_reason": finish_reason,
            "stop_reason": stop_reason,
            # The service counts the rows, which holds the engine's prompt to the length of the processor's.
            "routed_experts": None if rows is None else _npy(np.asarray(rows)[first_row:]),
            "weight_versions": [{"version": _version(output.extra_fields), "start": 0, "end": len(ids)}],
        }

    def _ending(
        self, said: str | None, ids: list[int], sampling: Sampling, max_tokens: int
    ) -> tuple[str | None, int | str | None]:
        """vLLM's finish and stop reasons. verl says `completed` for both a stop and a cut, so the tokens must tell."""
        if said in ("aborted", "abort"):
            return "abort", None
        if said not in ("completed", "length") or not ids:
            return said, None
        if ids[-1] == self._backend.eos_token_id and not sampling.ignore_eos:
            return "stop", None
        if ids[-1] in (sampling.stop_token_ids or ()):
            return "stop", ids[-1]
        may_stop = len(ids) > (sampling.min_tokens or 0)
        if may_stop and (stop := completed_stop(ids, sampling.stops, self._renderer.decode)):
            return "stop", stop
        return "length", None


def _error(status: int, message: str) -> web.Response:
    return web.json_response({"error": {"message": message, "code": status}}, status=status)


def _read_sampling(params: Json) -> Sampling:
    if params.get("logprobs") or "prompt_logprobs" in params:
        raise ValueError("verl returns a logprob for each sampled token, and no other.")
    for_the_route = ("logprobs", "detokenize", "skip_special_tokens", "routed_experts_prompt_start", "stream_interval")
    return msgspec.convert({key: value for key, value in params.items() if key not in for_the_route}, Sampling)


def vllm_params(sampling: Sampling, max_tokens: int) -> Json:
    """verl passes these to vLLM's `SamplingParams` as they are, so they need its Python types and not its JSON."""
    params: Json = msgspec.to_builtins(sampling) | {"max_tokens": max_tokens, "logprobs": True}
    params |= {"skip_special_tokens": False} if sampling.stops else {"detokenize": False}
    if sampling.min_tokens:
        params["min_tokens"] = min(sampling.min_tokens, max_tokens)
    if sampling.logit_bias:
        params["logit_bias"] = {int(id): bias for id, bias in sampling.logit_bias.items()}
    if sampling.structured_outputs or sampling.repetition_detection:
        from vllm import sampling_params as vllm  # slow to import, and most runs need neither

        if sampling.structured_outputs:
            params["structured_outputs"] = vllm.StructuredOutputsParams(**params["structured_outputs"])
        if sampling.repetition_detection:
            params["repetition_detection"] = vllm.RepetitionDetectionParams(**params["repetition_detection"])
    return params


def _version(extra_fields: Mapping[str, Any]) -> str:
    """verl's asynchronous client resumes a reply after an update, and does not say where. Its version is a range."""
    step = extra_fields.get("global_steps")
    first, last = extra_fields.get("min_global_steps", step), extra_fields.get("max_global_steps", step)
    if last is None:
        return UNNAMED
    return str(last) if first == last else f"{first or 0}-{last}"


def _npy(rows: np.ndarray[Any, Any]) -> str:
    file = io.BytesIO()
    np.save(file, rows)
    return pybase64.b64encode_as_string(file.getbuffer())


class EmbeddedService:
    """A service over a `VerlEngine`, on a thread of its own, since verl's post-processing blocks the worker's loop.

    The constructor blocks until the service listens. `settings` are the fields of `Settings`.
    """

    def __init__(self, backend: Backend, settings: Mapping[str, Any]) -> None:
        started: Future[None] = Future()
        serving = self._serve(backend, {"port": 0, "api_key": secrets.token_urlsafe(), **settings}, started)
        self._thread = threading.Thread(target=asyncio.run, args=(serving,), name="turnbridge", daemon=True)
        self._thread.start()
        started.result()

    async def _serve(self, backend: Backend, given: Json, started: "Future[None]") -> None:
        self._loop, self._closing = asyncio.get_running_loop(), asyncio.Event()
        async with AsyncExitStack() as stack:
            try:
                settings = Settings(**given)
                renderer = load_renderer(settings)
                self._engine = engine = VerlEngine(backend, renderer)
                url = await stack.enter_async_context(engine.listening())
                service = Service(settings.model_copy(update={"engine_api_key": engine.key}), renderer, [url])
                stack.push_async_callback(service.close)
                server = await stack.enter_async_context(listening(service))
                self.client = AsyncClient(server.url, settings.api_key)
            except Exception as error:
                started.set_exception(error)
                return
            started.set_result(None)
            await self._closing.wait()

    @contextmanager
    def playing(self, rollout_id: str, playing: Playing) -> Iterator[None]:
        """Hold this for as long as the rollout takes turns."""
        self._engine.playing[rollout_id] = playing
        try:
            yield
        finally:
            del self._engine.playing[rollout_id]

    def close(self) -> None:
        if self._thread.is_alive():
            self._loop.call_soon_threadsafe(self._closing.set)
            self._thread.join()
