"""The Inspector: its page, which takes no key, and the read-only routes behind it, which take the operator's."""

import asyncio
from importlib.resources import files
from pathlib import PurePath

from aiohttp import web

from turnbridge.api.http import SERVICE, Doc, Route, json_response
from turnbridge.errors import MediaNotFound, RouteNotFound, TurnNotFound
from turnbridge.inspector import views
from turnbridge.inspector.views import Outline, TurnView
from turnbridge.wire.arrays import to_json

_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_FILES = {file.name: file for file in files("turnbridge.inspector").joinpath("ui").iterdir()}

# With no Trusted Types policy allowed, the browser refuses to parse any string of the page's scripts as markup.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src 'self' blob:; "
    "media-src blob:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-store",
}


def _file(name: str) -> web.Response:
    content_type = _TYPES.get(PurePath(name).suffix)
    if name not in _FILES or content_type is None:
        raise RouteNotFound(f"The Inspector has no file {name[:100]!a}.")
    return web.Response(body=_FILES[name].read_bytes(), content_type=content_type, charset="utf-8", headers=_HEADERS)


async def page(request: web.Request) -> web.Response:
    return _file("index.html")


async def to_page(request: web.Request) -> web.Response:
    """The page's URLs are relative, for a proxy's path prefix, so it works at one depth only."""
    return web.Response(status=308, headers={"Location": "../ui"})


async def asset(request: web.Request) -> web.Response:
    name = request.match_info["file"]
    return await to_page(request) if name == "index.html" else _file(name)


async def outline(request: web.Request) -> web.Response:
    service = request.app[SERVICE]
    with service.store.open(request.match_info["id"]) as rollout:
        return json_response(await asyncio.to_thread(to_json, await views.outline(rollout)))


async def turn_view(request: web.Request) -> web.Response:
    service = request.app[SERVICE]
    with service.store.open(request.match_info["id"]) as rollout:
        view = await views.turn_view(rollout, request.match_info["turn"], service.renderer)
        return json_response(await asyncio.to_thread(to_json, view))


async def media(request: web.Request) -> web.Response:
    service, media_hash = request.app[SERVICE], request.match_info["hash"]
    with service.store.open(request.match_info["id"]) as rollout:
        if media_hash not in rollout.media.hashes:
            raise MediaNotFound(f"This rollout has no media file {media_hash[:100]!a}.")
        file = await asyncio.to_thread(rollout.read_media, media_hash)
    return web.Response(body=file.data, content_type=file.mime, headers=_HEADERS)


_ASSET = Doc("Read a file of the Inspector", ("text/javascript", "text/css", "image/svg+xml"), errors=(RouteNotFound,))
_VIEW = Doc("Read a turn with the text of each token", TurnView, errors=(TurnNotFound,))
_MEDIA = Doc("Read a media file of a rollout", ("image/*", "audio/*", "video/*"), errors=(MediaNotFound,))
ROUTES = (
    Route("GET", "/ui", page, "public", doc=Doc("Open the Inspector", ("text/html",))),
    Route("GET", "/ui/", to_page, "public", doc=Doc("Go to the Inspector", status=308)),
    Route("GET", "/ui/{file}", asset, "public", doc=_ASSET),
    Route("GET", "/rollouts/{id}/outline", outline, doc=Doc("Read a rollout with one line for each turn", Outline)),
    Route("GET", "/rollouts/{id}/turns/{turn}/view", turn_view, doc=_VIEW),
    Route("GET", "/rollouts/{id}/media/{hash}", media, doc=_MEDIA),
)
