"""Real vllm-omni on the CPU, which is built on first use and takes a minute and a half to start.

To keep one between runs, run `python -m tests.support.speech_engine`, and set the variable that it prints.
"""

import contextlib
import signal
import subprocess
import tempfile
import time
from pathlib import Path

from tests.support.paths import CACHE, ROOT
from tests.support.real_engine import free_port
from tests.support.service import service_process

FOLDER = CACHE / "speech-engine"
MODEL = str(FOLDER / "model")
PYTHON = FOLDER / "venv/bin/python"
URL_VARIABLE = "TEST_SPEECH_ENGINE_URL"
_START_TIMEOUT = 3600  # its three stages start one after the other


def program(name):
    """`turnbridge-speech`, or the stock `vllm-omni`. The build refuses to make either without its patches."""
    subprocess.run([ROOT / "scripts/build-speech-engine"], check=True)
    return FOLDER / name


@contextlib.contextmanager
def started(name, *flags):
    """As the child of a `turnbridge serve`. Yields the engine's URL once that has probed it, with either verdict."""
    port = free_port()
    flags = ["--engine-command", program(name), "--engine-port", port, "--", *flags]
    with (
        tempfile.TemporaryDirectory() as folder,
        service_process(Path(folder), MODEL, *flags, wait_for=None) as process,
    ):
        deadline = time.monotonic() + _START_TIMEOUT
        while not any(line["event"] == "engine ready" or "plug-in" in line.get("cause", "") for line in process.log):
            assert process.popen.poll() is None and time.monotonic() < deadline, process.log_path.read_text()[-4000:]
            time.sleep(0.5)
        yield f"http://127.0.0.1:{port}"


if __name__ == "__main__":
    with started("turnbridge-speech") as url, contextlib.suppress(KeyboardInterrupt):
        print(f"export {URL_VARIABLE}={url}", flush=True)
        signal.pause()
