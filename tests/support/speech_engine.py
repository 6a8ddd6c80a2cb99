"""Real vllm-omni on the CPU, which is built on first use and takes a minute and a half to start.

To keep one between runs, run `python -m tests.support.speech_engine`, and set the variable that it prints.
"""

import contextlib
import signal
import subprocess
import tempfile
from pathlib import Path

from tests.support.paths import CACHE, ROOT
from tests.support.real_engine import START_TIMEOUT, free_port
from tests.support.service import service_process

FOLDER = CACHE / "speech-engine"
MODEL = str(FOLDER / "model")
PYTHON = FOLDER / "venv/bin/python"
URL_VARIABLE = "TEST_SPEECH_ENGINE_URL"


def program(name):
    """`turnbridge-speech`, or the stock `vllm-omni`. The build refuses to make either without its patches."""
    subprocess.run([ROOT / "scripts/build-speech-engine"], check=True)
    return FOLDER / name


@contextlib.contextmanager
def started(name, *flags):
    """As the child of a `turnbridge serve`, whose start-up probes it has had. Yields the engine's URL."""
    port = free_port()
    flags = ["--engine-command", program(name), "--engine-port", port, "--", *flags]
    with (
        tempfile.TemporaryDirectory() as folder,
        service_process(Path(folder), MODEL, *flags, wait_for=None) as process,
    ):
        process.wait_until(timeout=START_TIMEOUT)
        yield f"http://127.0.0.1:{port}"


if __name__ == "__main__":
    with started("turnbridge-speech") as url, contextlib.suppress(KeyboardInterrupt):
        print(f"export {URL_VARIABLE}={url}", flush=True)
        signal.pause()
