"""The service as a process: start, run until a signal or the child engine's death, and stop in order."""

import asyncio
import ctypes
import gc
import logging
import resource
import signal
import sys
import warnings
from collections.abc import Coroutine
from contextlib import AsyncExitStack, suppress
from typing import Any

import uvloop
from PIL import Image

from turnbridge.api.server import listening
from turnbridge.engine.launcher import ChildEngine
from turnbridge.errors import StartupError
from turnbridge.logs import configure_logging
from turnbridge.render import Renderer
from turnbridge.service import Service, load_renderer
from turnbridge.settings import Settings

log = logging.getLogger(__name__)

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def serve(settings: Settings) -> None:
    """Raises `StartupError` when the service cannot start, or its child engine dies."""
    _tune_allocator()
    renderer = load_renderer(settings)
    configure_logging(settings.log_level)
    _tune_process(settings)
    uvloop.run(_run(settings, renderer))


def _tune_allocator() -> None:
    """It has to come before the first thread."""
    with suppress(AttributeError):  # only glibc has it
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_ARENA_MAX, 1)  # or each thread keeps the large buffers that it has freed
        mallopt(_M_MMAP_THRESHOLD, 2**23)  # by default it rises to 32 MiB, and large bodies leave holes in the heap
        mallopt(_M_TRIM_THRESHOLD, 2**26)  # or a turn's buffers go back to the kernel, and fault in at the next turn


def _tune_process(settings: Settings) -> None:
    # Each waiting turn holds two sockets, and the usual soft limit is 1,024.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):  # macOS reports no bound, and refuses to take none
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    # Pillow fills a frame while it opens some animations, and this is the check that it makes first.
    Image.MAX_IMAGE_PIXELS = settings.max_image_pixels
    warnings.simplefilter("error", Image.DecompressionBombWarning)
    # The imported libraries are most of the heap, and would make each full collection a long stall.
    gc.collect()
    gc.freeze()
    with suppress(AttributeError):  # only glibc has it
        ctypes.CDLL(None).malloc_trim(0)  # loading the tokenizer leaves tens of megabytes free
    gc.set_threshold(10_000)  # a long reply alone makes thousands of objects, which all die by their counts
    # The loop gives up the GIL at each socket call, and waits this long for a busy thread to give it back.
    sys.setswitchinterval(0.0005)


async def _run(settings: Settings, renderer: Renderer) -> None:
    signalled = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, signalled.set)
    child = None if settings.engine_url else ChildEngine(settings, renderer.config, renderer.engine_flags)
    async with AsyncExitStack() as stack:
        if child:
            stack.push_async_callback(child.stop)
            await child.start()
        service = Service(settings, renderer, [child.url] if child else settings.engine_url)
        stack.push_async_callback(service.close)
        server = await stack.enter_async_context(listening(service))
        death = asyncio.ensure_future(child.wait() if child else asyncio.Future[str]())
        stack.callback(death.cancel)
        await _first_of(death, signalled.wait())
        if death.done():
            raise StartupError(death.result())
        signalled.clear()
        await _first_of(death, signalled.wait(), server.drain())  # a second signal does not wait
    log.info("stopped")


async def _first_of(kept: asyncio.Future[Any], *others: Coroutine[Any, Any, object]) -> None:
    tasks: list[asyncio.Future[Any]] = [asyncio.create_task(other) for other in others]
    await asyncio.wait([kept, *tasks], return_when=asyncio.FIRST_COMPLETED)
    for task in tasks:
        task.cancel()
