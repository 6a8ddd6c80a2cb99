"""`/openapi.json` is valid, lists every route, and describes what the service really sends."""

import json
import re
from fnmatch import fnmatch
from functools import partial
from urllib.parse import quote

import msgspec
import pytest
from jsonschema import Draft202012Validator, ValidationError, validators
from openapi_spec_validator import OpenAPIV31SpecValidator

from tests.support.fake_engine import Mutate, StreamError
from tests.support.media import image, image_part, user
from tests.support.served import WEATHER, WEATHER_CALL
from turnbridge import errors
from turnbridge.api.openapi import template
from turnbridge.api.server import ROUTES

OPERATIONS = {(route.method, template(route)) for route in ROUTES}
HELLO = [{"role": "user", "content": "Hi"}]
TURNS = "/rollouts/{id}/turns"
SAMPLES = "/rollouts/{id}/samples"


def closed_properties(validator, properties, instance, schema):
    """The document lets replies gain fields. The service must send none that it does not list."""
    if "title" in schema and isinstance(instance, dict) and (unlisted := instance.keys() - properties.keys()):
        yield ValidationError(f"{schema['title']} does not list {unlisted}")
    yield from Draft202012Validator.VALIDATORS["properties"](validator, properties, instance, schema)


def type_or_binary(validator, kind, instance, schema):
    if schema.get("format") != "binary":
        yield from Draft202012Validator.VALIDATORS["type"](validator, kind, instance, schema)
    elif not isinstance(instance, bytes):
        yield ValidationError(f"{instance!r} is not binary")


Validator = validators.extend(Draft202012Validator, {"properties": closed_properties, "type": type_or_binary})


class Checked:
    """A client that holds each request that succeeds, and every reply, to the document."""

    def __init__(self, api, document):
        self.api, self.document = api, document
        self.succeeded = set()

    def validate(self, value, schema):
        Validator(schema | {"components": self.document["components"]}).validate(value)

    async def __call__(self, method, path, body=None, *, status=200, query=None, headers=None, **names):
        operation = self.document["paths"][path][method.lower()]
        options = {"json": body, "params": query, "headers": headers, "allow_redirects": False}
        async with self.api.http.request(method, path.format(**names), **options) as response:
            data = await response.read()
        assert response.status == status, data
        if response.ok:
            self.succeeded.add((method, path))
            self._check_request(operation, body, query or {})
        described = operation["responses"][str(status)]
        for name in described.get("headers", {}):
            schema = self.document["components"]["headers"][name]["schema"]
            value = response.headers[name]
            self.validate(int(value) if schema.get("type") == "integer" else value, schema)
        if "content" not in described:
            assert not data
            return None
        (content,) = (value for kind, value in described["content"].items() if fnmatch(response.content_type, kind))
        return self._read(response.content_type, data, content.get("schema"))

    def _check_request(self, operation, body, query):
        if body is not None:
            self.validate(body, operation["requestBody"]["content"]["application/json"]["schema"])
        else:
            assert not operation.get("requestBody", {}).get("required")
        listed = {parameter["name"] for parameter in operation["parameters"] if parameter["in"] == "query"}
        assert {name.partition(".")[0] for name in query} <= listed

    def _read(self, content_type, data, schema):
        decoders = {"application/json": json.loads, "application/msgpack": msgspec.msgpack.decode}
        if content_type == "text/event-stream":
            return [self._event(text, schema["items"]["anyOf"]) for text in data.decode().split("\n\n")[:-1]]
        if content_type in decoders:
            data = decoders[content_type](data)
            self.validate(data, schema)
        return data

    def _event(self, text, schemas):
        event = dict(line.split(": ", 1) for line in text.split("\n"))
        (schema,) = (schema for schema in schemas if Validator(schema).is_valid(event))
        if content := schema["properties"]["data"].get("contentSchema"):
            self.validate(json.loads(event["data"]), content)
        return event.get("event")


async def checked(api):
    return Checked(api, await api.call("GET", "/openapi.json"))


@pytest.fixture
async def call(api):
    return await checked(api)


async def test_the_document_is_valid_and_lists_every_route(call):
    document = call.document
    OpenAPIV31SpecValidator(document).validate()
    listed = {(method.upper(), path) for path, methods in document["paths"].items() for method in methods}
    assert listed == OPERATIONS, "give each Route a doc"

    text = json.dumps(document)
    assert set(re.findall(r'"#/components/schemas/([^"]+)"', text)) == document["components"]["schemas"].keys()
    codes = {error.code for error in vars(errors).values() if hasattr(error, "code")} - {"method_not_allowed"}
    assert {code for code in codes if f"`{code}`" not in text} == set()


async def test_fields_and_parameters_keep_their_descriptions_and_bounds(call):
    schemas = call.document["components"]["schemas"]
    assert "stored turn" in schemas["Fork"]["properties"]["turn"]["description"]
    query = {parameter["name"]: parameter for parameter in call.document["paths"]["/rollouts"]["get"]["parameters"]}
    assert query["limit"]["schema"] == {"type": "integer", "minimum": 1, "maximum": 1000, "default": 100}
    assert query["finished"]["schema"] == {"type": "boolean"}
    call.validate({"metadata.step": "3"}, query["metadata"]["schema"])
    with pytest.raises(ValidationError):
        call.validate({"step": "3"}, query["metadata"]["schema"])


async def test_every_route_answers_as_described(start, engine):
    engine.options.sampling_masks = True
    call = await checked(await start())
    options = {"tools": [WEATHER], "metadata": {"step": 3}, "group": "g", "sampling": {"top_k": 5, "seed": 1}}
    id = (await call("POST", "/rollouts", options, status=201))["id"]
    engine.script(WEATHER_CALL, "<tool_call>\nnonsense\n</tool_call>")
    first = await call("POST", TURNS, {"parent": None, "messages": [user("See", image_part(image()))]}, id=id)
    result = {"role": "tool", "tool_call_id": first["message"]["tool_calls"][0]["id"], "content": "Rain"}
    second = await call("POST", TURNS, {"parent": first["id"], "messages": [result]}, id=id)
    assert first["routed_experts"] and first["sampling_mask"] and first["media"] and second["tool_call_errors"]
    events = await call("POST", TURNS, {"parent": second["id"], "messages": HELLO, "stream": True}, id=id)
    assert set(events) == {"delta", "turn"}
    await use_dialects(call, "/rollouts/{id}/v1", id=id)
    key = (await call("GET", "/rollouts/{id}", id=id))["api_key"]
    await use_dialects(partial(call, headers={"x-api-key": key}), "/v1")

    for query in ({}, {"messages": "true", "media": "table"}, {"leaf": first["id"], "routed_experts": "false"}):
        for accept in ("application/json", "application/msgpack"):
            assert (await call("GET", SAMPLES, query=query, headers={"Accept": accept}, id=id))["samples"]
    for query in ({}, {"messages": "true", "media": "table", "abandoned": "false", "id": id}):
        for accept in ("application/json", "application/msgpack"):
            assert (await call("GET", "/samples", query=query, headers={"Accept": accept}))["samples"]
    assert (await call("GET", "/rollouts", query={"metadata.step": "3", "limit": 1}))["rollouts"]
    assert (await call("GET", "/overview", query={"by": "metadata.step"}))["slices"]
    await call("POST", "/rollouts/{id}/audit", query={"leaf": second["id"]}, id=id)
    await call("GET", "/rollouts/{id}/outline", id=id)
    await call("GET", "/rollouts/{id}/media/{hash}", id=id, hash=first["media"][0]["hash"])
    for turn in (await call("GET", "/rollouts/{id}", id=id))["turns"]:
        await call("GET", "/rollouts/{id}/turns/{turn}/view", id=id, turn=turn["id"])
    await call("POST", "/rollouts/{id}/give-up", headers={"Idempotency-Key": "k"}, status=204, id=id)
    await call("POST", "/rollouts/{id}/finish", id=id)
    await call("POST", "/rollouts/{id}/finish", {"reward": 0.5, "turn_rewards": {first["id"]: 1}}, id=id)
    await call("DELETE", "/rollouts", query={"failed": "true"})
    await call("DELETE", "/rollouts/{id}", status=204, id=id)

    await call("PUT", "/policy", {"version": "1"})
    await call("DELETE", "/policy", status=204)
    for path in ("/policy", "/healthz", "/readyz", "/metrics", "/openapi.json", "/ui"):
        await call("GET", path)
    await call("GET", "/ui/", status=308)
    for file in ("app.js", "style.css", "icon.svg"):
        await call("GET", "/ui/{file}", file=file)
    assert call.succeeded == OPERATIONS, "call each new route here"


async def use_dialects(call, base, **names):
    """Their bodies are the vendors' to describe. The document has their media types, keys and errors."""
    call = partial(call, **names)
    await call("GET", f"{base}/rollout")
    model = (await call("GET", f"{base}/models"))["data"][0]["id"]
    await call("GET", f"{base}/models/{{name}}", name=quote(model, safe=""))
    chat, responses = {"model": model, "messages": HELLO, "max_tokens": 8}, {"model": model, "input": "Hello"}
    for path, body in (("chat/completions", chat), ("messages", chat), ("responses", responses)):
        for stream in (False, True):
            assert await call("POST", f"{base}/{path}", body | {"stream": stream})
        await call("POST", f"{base}/{path}", {"model": model, "messages": 1, "input": 1}, status=400)
    await call("POST", f"{base}/messages/count_tokens", chat)
    await call("POST", f"{base}/responses/input_tokens", responses)


async def test_failures_are_as_described(start, engine):
    api = await start(max_body_bytes=4096)
    call, id = await checked(api), await api.create()
    root = {"parent": None, "messages": HELLO}

    await call("GET", "/rollouts", query={"limit": 0}, status=400)
    await call("POST", TURNS, root | {"sampling": {"heat": 1}}, status=400, id=id)
    await call("POST", TURNS, root | {"messages": [user(image_part(b"no image"))]}, status=400, id=id)
    await call("POST", TURNS, root | {"parent": "none"}, status=404, id=id)
    await call("GET", SAMPLES, query={"leaf": "none"}, status=404, id=id)
    await call("GET", "/rollouts/{id}/media/{hash}", status=404, id=id, hash="0" * 64)
    await call("GET", "/ui/{file}", status=404, file="none.js")
    await call("POST", "/rollouts", {"group": "g" * 5000}, status=413)
    await call("POST", TURNS, root, headers={"Idempotency-Key": "k"}, id=id)
    await call("POST", TURNS, root | {"messages": HELLO * 2}, headers={"Idempotency-Key": "k"}, status=409, id=id)
    engine.fail(Mutate(lambda reply: reply["prompt_token_ids"].pop()))
    await call("POST", TURNS, root, status=502, id=id)
    engine.options.token_delay = 0.01
    engine.fail(StreamError(after=7, status=400))
    assert (await call("POST", TURNS, root | {"stream": True}, id=id))[-1] == "error"
    await api.finish(id)
    await call("POST", TURNS, root, status=409, id=id)
    api.bridge.is_draining = True
    await call("GET", "/readyz", status=503)
    await call("POST", "/rollouts", {}, status=503)


@pytest.mark.parametrize("key", ["rollout", "none"])
async def test_each_route_takes_the_keys_that_it_lists(start, key):
    api = await start(api_key="operator-key")
    call, created = await checked(api), await api.call("POST", "/rollouts")
    headers = {"Authorization": f"Bearer {created['api_key'] if key == 'rollout' else 'wrong'}"}
    names = {"id": created["id"], "turn": "none", "hash": "none", "file": "app.js", "name": "none"}
    for method, path in sorted(OPERATIONS):
        security = call.document["paths"][path][method.lower()]["security"]
        if security and {f"{key}Bearer": []} not in security:
            await call(method, path, headers=headers, status=401, **names)
        else:
            async with api.http.request(method, path.format(**names), headers=headers) as response:
                assert response.status != 401, path


async def test_a_missing_rollout_is_as_described_on_every_route(call):
    for method, path in sorted(OPERATIONS):
        if "{id}" in path:
            await call(method, path, status=404, id="none", turn="none", hash="none", name="none")


async def test_the_check_refuses_a_reply_that_differs(call, api):
    turn = await api.turn(await api.create(), None, "Hi")
    schema = {"$ref": "#/components/schemas/Turn"}
    call.validate(turn, schema)
    for changed in (turn | {"extra": 1}, turn | {"mask": [1]}, {key: turn[key] for key in list(turn)[1:]}):
        with pytest.raises(ValidationError):
            call.validate(changed, schema)
