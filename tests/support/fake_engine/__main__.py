"""python -m tests.support.fake_engine MODEL --port N [--reply-tokens 150 --routing 48x8x128 ...]

Every field of `Options` is a flag. `serve` before MODEL and vLLM's other flags are ignored, so this can stand in for
the `vllm` program.
"""

import argparse
import asyncio
import os
import signal
import sys

import msgspec
import uvloop

from tests.support.fake_engine import FakeEngine, Options, Routing


def routing(text):
    return None if text == "none" else Routing(*map(int, text.split("x")))


def parse(arguments):
    parser = argparse.ArgumentParser(usage=__doc__, argument_default=argparse.SUPPRESS, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--host")
    parser.add_argument("--port", type=int)
    parser.add_argument("--uds")
    parser.add_argument("--routing", type=routing, metavar="LAYERSxTOP_KxEXPERTS|none")
    parser.add_argument("--adapters", nargs="+")
    parser.add_argument("--api-key", default=os.environ.get("VLLM_API_KEY"))
    for field in msgspec.structs.fields(Options):
        flag = "--" + field.name.replace("_", "-")
        if field.type is bool:
            parser.add_argument(flag, action=argparse.BooleanOptionalAction)
        elif field.name not in ("routing", "adapters", "api_key"):
            parser.add_argument(flag, type=lambda text, kind=field.type: msgspec.convert(text, kind, strict=False))
    if arguments[:1] == ["serve"]:
        return parser.parse_known_args(arguments[1:])[0]
    return parser.parse_args(arguments)


async def serve(settings):
    stopped = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stopped.set)
    async with FakeEngine(**vars(settings)) as engine:
        print(engine.url, flush=True)
        await stopped.wait()


if __name__ == "__main__":
    uvloop.run(serve(parse(sys.argv[1:])))
