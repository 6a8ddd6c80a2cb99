"""One call of `POST /inference/v1/generate`."""

import asyncio

import msgspec
from aiohttp import web

from tests.support.fake_engine.faults import Abort, Drop, Hold, Mutate, Refusal, Status, StreamError
from tests.support.fake_engine.prompts import Prompt, Seen
from tests.support.fake_engine.replies import ReplyWriter, event
from tests.support.fake_engine.sampler import Params
from tests.support.fake_engine.speech import read_speech, speak


class Exchange(msgspec.Struct):
    """One request and what became of it. It is recorded on arrival and filled in as the request runs."""

    request: dict
    headers: dict[str, str]  # names in lower case
    num_bytes: int
    rank: int = 0
    prompt: list[int] = []  # expanded
    media: list[Seen] = []
    completion: list[int] = []
    versions: list[str] = []  # the version that the engine named for each token of the completion
    weights: list[str] = []  # the weights that really sampled each: a LoRA's, or else the model's
    finish_reason: str | None = None
    stop_reason: int | str | None = None
    speech: dict | None = None
    status: int | None = None  # an error's code even inside a stream; None while running, or if the connection broke
    client_left: bool = False

    @property
    def token_ids(self):
        return self.prompt + self.completion

    @property
    def params(self):
        return self.request.get("sampling_params", {})

    @property
    def parts(self):
        return self.request.get("content_parts") or []


def json_response(payload, status=200):
    body = payload if isinstance(payload, bytes) else msgspec.json.encode(payload)
    return web.Response(body=body, status=status, content_type="application/json")


class Generation:
    def __init__(self, engine, request, exchange):
        self._engine, self._options, self._request, self._exchange = engine, engine.options, request, exchange
        self._stream = None
        self._fault = None
        self._speech = None

    async def respond(self):
        try:
            return await self._serve()
        except Refusal as refusal:
            self._exchange.status = refusal.status
            if self._stream is None:
                return json_response(refusal.body, refusal.status)
            await self._stream.write(event(refusal.body) + b"data: [DONE]\n\n")
            return self._stream
        except ConnectionError:  # the client left between two writes
            return self._stream

    async def _serve(self):
        engine, exchange = self._engine, self._exchange
        is_probe = exchange.headers.get("x-session-id") == "turnbridge-probe"  # which is invisible to tests
        if not is_probe and (response := self._admit()):
            return response
        params, prompt = self._read_request()
        if exchange.request.get("stream") and not (isinstance(self._fault, Drop) and self._fault.after is None):
            # From here on, vLLM reports errors inside a 200.
            self._stream = web.StreamResponse(headers={"content-type": "text/event-stream; charset=utf-8"})
            await self._stream.prepare(self._request)
        await self._enter_core(params, prompt)
        writer = ReplyWriter(exchange, params, self._options, engine.model_name)
        if is_probe:
            engine.num_probes += 1
            exchange.completion, exchange.versions = engine.checkpoint.word_ids[:1], [engine.scheduler.weight_version]
            exchange.finish_reason = "length"
            return await self._finish(writer)
        reply = engine.sampler.resume(prompt)
        if reply is None:
            reply = engine.sampler.new_reply(exchange, params, engine.respond)
        return await self._run(params, prompt, reply, writer)

    def _admit(self):
        """Record the request and draw its fault. A fault that refuses at once gives the response."""
        self._fault = fault = self._engine.admit(self._exchange)
        if not isinstance(fault, Status):
            return None
        if isinstance(fault.body, str):
            raise Refusal(fault.body, fault.status)
        self._exchange.status = fault.status
        return json_response(fault.body, fault.status)

    def _read_request(self):
        engine, exchange, options = self._engine, self._exchange, self._options
        try:
            params = msgspec.convert(exchange.request["sampling_params"], Params)
        except (KeyError, msgspec.ValidationError) as error:
            raise Refusal(f"bad sampling_params: {error}") from error
        if (count := len(set(params.stop))) > options.max_stop_strings:
            raise Refusal(
                f"Too many stop strings: {count}. The max number is {options.max_stop_strings}.", param="stop"
            )
        if not exchange.request.get("token_ids"):
            raise Refusal("token_ids must have at least 1 item")
        if (model := exchange.request.get("model")) not in (None, engine.model_name, *options.adapters, *engine.loras):
            raise Refusal(f"The model `{model}` does not exist.", 404, "model")
        if options.shape == "rust" and params.logit_bias:
            raise Refusal("logit_bias is not supported.")
        exchange.rank = int(exchange.headers.get("x-data-parallel-rank", engine.num_requests % options.ranks))
        if not 0 <= exchange.rank < options.ranks:
            raise Refusal(f"data_parallel_rank {exchange.rank} is out of range [0, {options.ranks}).")
        server = engine.server_of(self._request) if options.api_servers > 1 else 0
        prompt = Prompt(engine.checkpoint, options, engine.caches[exchange.rank, server], exchange.request)
        exchange.prompt, exchange.media = prompt.token_ids, prompt.media
        if options.speaks and exchange.request.get("speech") is not None:
            self._speech = read_speech(exchange.request, prompt.token_ids, engine.checkpoint)
        return params, prompt

    async def _enter_core(self, params, prompt):
        options, scheduler, length = self._options, self._engine.scheduler, len(prompt.token_ids)
        if length >= options.max_model_len:
            raise Refusal(_too_long(length, options))
        if (largest := max(prompt.token_ids)) >= self._engine.checkpoint.vocab_size:
            raise Refusal(f"Token id {largest} is out of vocabulary")
        if options.routing and not 0 <= params.routed_experts_prompt_start <= length:
            message = f"routed_experts_prompt_start must be between 0 and the prompt length ({length}), inclusive."
            raise Refusal(message, param="routed_experts_prompt_start")
        if options.sampling_masks and (params.top_k <= 0 or params.temperature == 0):
            raise Refusal("", 500)
        if options.shape == "0.32":
            await scheduler.until(lambda: scheduler.pause_mode is None)
        elif scheduler.pause_mode in ("abort", "wait"):
            raise Refusal("Generation is paused. Please retry after it resumes.", 503)
        prompt.reach_core()

    async def _run(self, params, prompt, reply, writer):
        exchange, sampler = self._exchange, self._engine.sampler
        with self._engine.scheduler.running(exchange.rank) as run:
            try:
                await self._sample(run, sampler.complete(reply, params, len(prompt.token_ids)), writer)
            except (asyncio.CancelledError, ConnectionError, Refusal) as error:
                exchange.client_left = not (run.dropped or isinstance(error, Refusal))
                if not exchange.client_left:
                    sampler.suspend(prompt, exchange.completion, reply, delivered=False)
                raise
            if self._speech:  # it is never resumed
                return await self._finish(writer)
            if exchange.finish_reason == "abort" or (exchange.finish_reason, params.max_tokens) == ("length", 1):
                sampler.suspend(prompt, exchange.completion, reply, delivered=True)
            return await self._finish(writer)

    async def _sample(self, run, completion, writer):
        exchange, options, scheduler = self._exchange, self._options, self._engine.scheduler
        total = len(completion.token_ids)
        fault_at = total + 1
        if isinstance(self._fault, Abort | Hold | Drop | StreamError):
            fault_at = self._fault.after or 0
            if not isinstance(self._fault, Abort):
                fault_at = min(fault_at, total - 1)
        streaming = self._stream is not None and not isinstance(self._fault, Mutate)
        stride = options.tokens_per_chunk if streaming or options.token_delay else total
        while (done := len(exchange.completion)) < total:
            if done == fault_at:
                await self._strike(run)
            end = min(done + stride, total, fault_at if done < fault_at else total)
            await scheduler.step(run, options.token_delay * (end - done) + (0 if done else options.request_delay))
            if run.aborted.is_set():
                exchange.finish_reason = "abort"
                return
            exchange.completion += completion.token_ids[done:end]
            exchange.versions += [scheduler.weight_version] * (end - done)
            exchange.weights += [self._engine.loras.get(exchange.request.get("model"), self._engine.weights)] * (
                end - done
            )
            self._engine.num_sampled[exchange.rank] += end - done
            if streaming and end < total and writer.is_chunk_due():
                await self._stream.write(event(writer.next_chunk()))
        exchange.finish_reason, exchange.stop_reason = completion.finish_reason, completion.stop_reason
        if self._speech and isinstance(self._fault, Abort) and self._fault.after == total:
            exchange.finish_reason = "abort"
        elif self._speech:
            exchange.speech = speak(self._speech, exchange.completion)

    async def _strike(self, run):
        match self._fault:
            case Abort():
                run.aborted.set()
            case Hold():
                self._engine.hold()
            case StreamError(status=status, message=message):
                raise Refusal(message, status)
            case Drop():
                run.dropped = True
                self._request.transport.close()
                await asyncio.Future()  # aiohttp cancels this handler once the connection is gone

    async def _finish(self, writer):
        if isinstance(self._fault, Mutate):
            payload = msgspec.to_builtins(writer.whole())  # a copy, so that the record stays true
            self._fault.change(payload)
        else:
            payload = writer.whole() if self._stream is None else writer.next_chunk()
        self._exchange.status = 200
        if self._stream is None:
            return json_response(payload)
        with_usage = (self._exchange.request.get("stream_options") or {}).get("include_usage")
        usage = event(writer.usage_chunk()) if with_usage else b""
        await self._stream.write(event(payload) + usage + b"data: [DONE]\n\n")
        return self._stream


def _too_long(length, options):
    limit = options.max_model_len
    if options.shape == "rust":
        return f"This model's maximum context length is {limit} tokens, but the prompt contains {length} input tokens."
    plus = " plus the number of requested output tokens (at least 1)" if length == limit else ""
    return f"The decoder prompt (length {length}){plus} is longer than the maximum model length of {limit}."
