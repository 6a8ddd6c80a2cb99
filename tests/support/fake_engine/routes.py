"""vLLM's routes, and under /fake the controls for a fake that runs as a process."""

import asyncio
import collections

import msgspec
from aiohttp import web

from tests.support.fake_engine.faults import JsonFault, Refusal
from tests.support.fake_engine.generation import Exchange, Generation, json_response
from tests.support.fake_engine.options import Options
from tests.support.fake_engine.speech import TALKER

WEIGHT_ROUTES = {"/pause", "/resume", "/is_paused", "/weight_info", "/update_weight_version", "/collective_rpc"}


class Routes:
    def __init__(self, engine):
        self._engine = engine
        self._restart = None

    def app(self):
        app = web.Application(client_max_size=2**32, middlewares=[self._check_key])
        for path, handler in {
            "/health": self._health,
            "/version": self._version,
            "/v1/models": self._models,
            "/inference/v1/talker": self._talker,
            "/metrics": self._metrics,
            "/is_paused": self._is_paused,
            "/weight_info": self._weight_info,
            "/fake/exchanges": self._exchanges,
            "/fake/stats": self._stats,
        }.items():
            app.router.add_get(path, handler)
        for path, handler in {
            "/inference/v1/generate": self._generate,
            "/tokenize": self._tokenize,
            "/pause": self._pause,
            "/resume": self._resume,
            "/update_weight_version": self._update_weight_version,
            "/collective_rpc": self._reload_weights,
            "/v1/load_lora_adapter": self._load_lora,
            "/v1/unload_lora_adapter": self._unload_lora,
            "/reset_mm_cache": self._reset_mm_cache,
            "/fake/script": self._script,
            "/fake/faults": self._faults,
            "/fake/options": self._options,
            "/fake/{action:hold|release}": self._gate,
            "/fake/restart": self._crash,
        }.items():
            app.router.add_post(path, handler)
        return app

    @web.middleware
    async def _check_key(self, request, handler):
        key = self._engine.options.api_key
        guarded = request.path.startswith(("/v1/", "/inference/"))
        if key and guarded and request.headers.get("authorization") != f"Bearer {key}":
            return json_response({"error": "Unauthorized"}, 401)
        if request.path in WEIGHT_ROUTES and not self._engine.options.weight_routes:
            return json_response({"detail": "Not Found"}, 404)
        return await handler(request)

    async def _generate(self, request):
        body = await request.read()
        try:
            if request.content_type != "application/json":
                raise ValueError("Unsupported Media Type: Only 'application/json' is allowed")
            fields = msgspec.json.decode(body, type=dict)
        except ValueError as error:
            return json_response(Refusal(str(error)).body, 400)
        headers = {name.lower(): value for name, value in request.headers.items()}
        return await Generation(self._engine, request, Exchange(fields, headers, len(body))).respond()

    async def _health(self, request):
        await asyncio.sleep(self._engine.options.health_delay)
        return web.Response()

    async def _version(self, request):
        shape = self._engine.options.shape
        return json_response({"version": f"{shape}.0" if shape.startswith("0.") else "0.36.0"})

    async def _models(self, request):
        name, options = self._engine.model_name, self._engine.options
        cards = [
            (name, None, options.max_model_len),
            *((adapter, name, None) for adapter in [*options.adapters, *self._engine.loras]),
        ]
        data = [
            {"id": card, "object": "model", "owned_by": "vllm", "root": card, "parent": parent, "max_model_len": length}
            for card, parent, length in cards
        ]
        return json_response({"object": "list", "data": data})

    async def _talker(self, request):
        return json_response(TALKER) if self._engine.options.speaks else json_response({"detail": "Not Found"}, 404)

    async def _tokenize(self, request):
        body = await request.json()
        if body.get("model") not in (
            None,
            self._engine.model_name,
            *self._engine.options.adapters,
            *self._engine.loras,
        ):
            return json_response(Refusal(f"The model `{body['model']}` does not exist.", 404, "model").body, 404)
        tokens = self._engine.checkpoint.encode(body["prompt"], body.get("add_special_tokens", True))
        limit = self._engine.options.max_model_len
        return json_response({"count": len(tokens), "max_model_len": limit, "tokens": tokens, "token_strs": None})

    async def _metrics(self, request):
        engine = self._engine
        lines = [f"process_start_time_seconds {engine.started_at}"] if engine.options.api_servers == 1 else []
        running = collections.Counter(run.rank for run in engine.scheduler.runs)
        for name, kind, by_rank in [
            ("vllm:num_requests_running", "gauge", running),
            ("vllm:generation_tokens_total", "counter", engine.num_sampled),
        ]:
            lines.append(f"# TYPE {name} {kind}")
            for rank in range(engine.options.ranks):
                lines.append(f'{name}{{engine="{rank}",model_name="{engine.model_name}"}} {by_rank[rank]:.1f}')
        lines += [f'vllm:num_requests_running{{stage="{stage}"}} 0.0' for stage in range(1, engine.options.stages)]
        return web.Response(text="\n".join(lines) + "\n")

    async def _pause(self, request):
        query = request.query
        await self._engine.pause(query.get("mode", "abort"), query.get("clear_cache", "true").lower() == "true")
        return json_response({"status": "paused"})

    async def _resume(self, request):
        self._engine.resume()
        return json_response({"status": "resumed"})

    async def _is_paused(self, request):
        return json_response({"is_paused": self._engine.scheduler.pause_mode is not None})

    async def _update_weight_version(self, request):
        version = (await request.json())["new_version"]
        self._engine.set_weight_version(version)
        return json_response({"success": True, "new_version": version})

    async def _weight_info(self, request):
        return json_response({"weight_version": self._engine.scheduler.weight_version})

    async def _reload_weights(self, request):
        engine, path = self._engine, (await request.json())["kwargs"]["weights_path"]
        # What a failed load leaves behind spoils the next one too, with no error.
        is_spoiled, engine.has_failed_load = engine.has_failed_load, path in engine.failing_paths
        engine.weights = "a mix" if is_spoiled or engine.has_failed_load else path
        if engine.has_failed_load:
            return json_response(Refusal("Call to collective_rpc method failed", 500).body, 500)
        return json_response({"results": [None]})

    async def _load_lora(self, request):
        body = await request.json()
        if body["lora_path"] in self._engine.failing_paths:
            return json_response(Refusal("No adapter found", 404).body, 404)
        self._engine.loras[body["lora_name"]] = body["lora_path"]
        return web.Response()

    async def _unload_lora(self, request):
        if self._engine.loras.pop((await request.json())["lora_name"], None) is None:
            return json_response(Refusal("The lora adapter cannot be found.", 404).body, 404)
        return web.Response()

    async def _reset_mm_cache(self, request):
        self._engine.clear_media_cache()
        return web.Response()

    async def _exchanges(self, request):
        return json_response(self._engine.exchanges[int(request.query.get("start", 0)) :])

    async def _stats(self, request):
        engine = self._engine
        counts = {"requests": engine.num_requests, "bytes": engine.num_bytes, "probes": engine.num_probes}
        return json_response(counts | {"running": len(engine.scheduler.runs), "held": engine.scheduler.num_blocked})

    async def _script(self, request):
        self._engine.script(*await request.json())
        return web.Response()

    async def _faults(self, request):
        self._engine.fail(*msgspec.json.decode(await request.read(), type=list[JsonFault]))
        return web.Response()

    async def _options(self, request):
        changes = await request.json()
        checked = msgspec.convert(changes, Options)
        for name in changes:
            setattr(self._engine.options, name, getattr(checked, name))
        return web.Response()

    async def _gate(self, request):
        getattr(self._engine, request.match_info["action"])()
        return web.Response()

    async def _crash(self, request):
        """Answer, then go down for `seconds`. Unlike a new process, the engine keeps its record."""
        response = web.Response()
        await response.prepare(request)
        await response.write_eof()
        self._restart = asyncio.create_task(self._go_down(float(request.query.get("seconds", 0))))
        return response

    async def _go_down(self, seconds):
        await self._engine.stop()
        await asyncio.sleep(seconds)
        await self._engine.start()
