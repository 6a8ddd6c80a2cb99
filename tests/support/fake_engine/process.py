import contextlib
import subprocess
import sys

from tests.support.paths import ROOT


@contextlib.contextmanager
def fake_engine_process(model, *flags):
    """Run the fake on a free port, unless the flags name one. Yields its URL and its process, once it listens."""
    command = [sys.executable, "-m", "tests.support.fake_engine", str(model), *map(str, flags)]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().strip()
            assert url, "the fake engine did not start"
            yield url, process
        finally:
            process.kill()
