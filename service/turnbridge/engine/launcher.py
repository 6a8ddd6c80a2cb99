"""vLLM as a child process: the flags that the bridge needs, its output in our log, and no life beyond ours."""

import asyncio
import collections
import concurrent.futures
import logging
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from msgspec import Struct

from turnbridge.engine.errors import NEEDS_NEWER, without_media
from turnbridge.engine.flags import SHARED, flag_of, hub_token, read_flags, routing_obstacle, without_token
from turnbridge.errors import StartupError
from turnbridge.settings import Settings

logger = logging.getLogger("turnbridge.engine.child")

STOP_TIMEOUT = 20.0
_CAUSE_SECONDS = 120  # output from longer before an exit does not explain it

# Leads the child's process group, and reads a pipe that only the service holds. However the service ends, the pipe
# closes and the whole group goes with it, vLLM's workers included. $1 is the socket's folder.
_WATCHDOG = 'trap "" TERM; read _; kill -TERM 0; rm -rf -- "$1"; sleep 5; kill -KILL 0'

_TEXT_CONFIGS = ("thinker_config", "text_config", "llm_config", "language_config")
_EXPERT_COUNTS = ("num_experts", "moe_num_experts", "n_routed_experts", "num_local_experts")

_LOG_LINE = re.compile(r"(?:\((?P<process>[^)]*pid=\d+)\) ?)?(?:[A-Z]+ [\d-]+ [\d:]+ \[[^]]*\] ?)?(?P<text>.*)")
_ERROR = re.compile(r"[\w.]*(Error|Exception): |[\w .]+: error: ")
_POINTS_ELSEWHERE = re.compile(r"See (root cause|stack trace)")


class _Line(Struct, frozen=True):
    time: float
    process: str | None
    text: str


class ChildEngine:
    """`config` is the checkpoint's config.json, and `needed` the flags that its layout calls for.

    `url` is known once `start` has returned.
    """

    def __init__(self, settings: Settings, config: dict[str, Any], needed: Sequence[str] = ()) -> None:
        self.url = ""
        self._settings = settings
        model = os.path.expanduser(settings.model)  # noqa: PTH111 (a Hub name is no path)
        self._command = [_find_program(settings.engine_command), "serve", model, *_flags(settings, config), *needed]
        self._output: collections.deque[_Line] = collections.deque(maxlen=500)
        self._exited: concurrent.futures.Future[str] = concurrent.futures.Future()
        self._folder = ""
        self._watchdog: subprocess.Popen[bytes] | None = None
        self._child: subprocess.Popen[str] | None = None

    async def start(self) -> None:
        """Start the child. It answers at `url` only once it has loaded the model."""
        command, environment = [*self._command, *self._choose_address()], _environment(self._settings)
        logger.info("starting %s", shlex.join(command))  # without the user's flags, which may hold a token
        # A process group of their own keeps a terminal's Ctrl-C from them, so that admitted turns can finish.
        self._watchdog = subprocess.Popen(
            ["/bin/sh", "-c", _WATCHDOG, "turnbridge-watchdog", self._folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=0,
        )
        try:
            self._child = subprocess.Popen(
                [*command, *without_token(self._settings.engine_args)],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                errors="replace",
                process_group=self._watchdog.pid,
            )
        except OSError as error:
            await self.stop()
            raise StartupError(f"cannot start {command[0]}: {error}") from error
        threading.Thread(target=self._follow, args=[self._child, environment.get("HF_TOKEN")], daemon=True).start()

    async def wait(self) -> str:
        """Return when the child has exited, with the cause."""
        return await asyncio.shield(asyncio.wrap_future(self._exited))

    async def stop(self) -> None:
        watchdog, self._watchdog = self._watchdog, None
        if watchdog is None:
            return
        try:
            if self._child:
                self._child.terminate()
                await asyncio.wait_for(self.wait(), STOP_TIMEOUT)
        except TimeoutError:
            logger.warning("vLLM did not stop within %g s, so it is killed", STOP_TIMEOUT)
        finally:
            # The watchdog is not reaped yet, so its id still names this group and no other.
            os.killpg(watchdog.pid, signal.SIGKILL)
            watchdog.communicate()
            if self._folder:
                shutil.rmtree(self._folder, ignore_errors=True)

    def _choose_address(self) -> list[str]:
        host, port = self._settings.engine_host, self._settings.engine_port
        if port is None:
            self._folder = tempfile.mkdtemp(prefix="turnbridge-", dir=_socket_folder())  # only this user may enter it
            self.url = f"unix:{self._folder}/vllm.sock"
            return ["--uds", self.url.removeprefix("unix:")]
        try:
            # Otherwise the service would take whatever already answers there for its child.
            socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
        except OSError as error:
            raise StartupError(f"vLLM cannot listen on {host} port {port}: {error.strerror}") from error
        reachable = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        self.url = f"http://[{reachable}]:{port}" if ":" in reachable else f"http://{reachable}:{port}"
        return ["--host", host, "--port", str(port)]

    def _follow(self, child: subprocess.Popen[str], token: str | None) -> None:
        reader = threading.Thread(target=self._read, args=[child, token], daemon=True)
        reader.start()
        status = child.wait()
        reader.join(timeout=1)  # a worker that outlives the child keeps the pipe open
        self._exited.set_result(_describe_exit(status, self._output.copy()))

    def _read(self, child: subprocess.Popen[str], token: str | None) -> None:
        assert child.stdout
        with child.stdout as lines:
            for line in lines:
                text = without_media(line.replace(token, "...") if token else line)
                if (parts := _LOG_LINE.match(text.rstrip())) and parts["text"]:
                    self._output.append(_Line(time.monotonic(), parts["process"], parts["text"]))
                    logger.info("%s", parts[0])


def _find_program(command: str | None) -> str:
    if command:
        found = shutil.which(Path(command).expanduser())
        if found is None:
            raise StartupError(f"--engine-command {command} is not a program that can be run")
        return str(found)
    found = shutil.which("vllm", path=Path(sys.executable).parent) or shutil.which("vllm")
    if found is None:
        raise StartupError(
            "vLLM is not installed. With an NVIDIA GPU, install turnbridge's `vllm` extra (pip install '.[vllm]' in "
            "the checkout). Without one, run scripts/build-engine and pass the program that it makes as "
            "--engine-command. To use a vLLM that already runs, pass --engine-url."
        )
    return found


def _flags(settings: Settings, config: dict[str, Any]) -> list[str]:
    """The bridge's own flags. The user's come later on the command line, so theirs win."""
    theirs = read_flags(settings.engine_args)
    flags = ["--enable-scale-out", "--logprobs-mode", settings.logprobs_mode, "--disable-uvicorn-access-log"]
    # These two are left out where the user has chosen, since they would win over a --config file.
    if "--no-enable-prompt-tokens-details" not in theirs:
        flags.append("--enable-prompt-tokens-details")
    if "--max-model-len" not in theirs:  # or vLLM refuses to start where the model's full context does not fit
        flags.append("--max-model-len=auto")
    for name in SHARED:
        if value := getattr(settings, name):
            flags.append(f"{flag_of(name)}={os.path.expanduser(value)}")  # noqa: PTH111
    if is_moe(config):
        if obstacle := routing_obstacle(theirs):
            logger.warning("samples will have no routed experts, because of %s", obstacle)
        else:
            flags.append("--enable-return-routed-experts")
    return flags


def is_moe(config: dict[str, Any]) -> bool:
    nested = (config[name] for name in _TEXT_CONFIGS if isinstance(config.get(name), dict))
    return any(config.get(name) for name in _EXPERT_COUNTS) or any(map(is_moe, nested))


def _socket_folder() -> str:
    """A socket's path has room for about 100 bytes, and vLLM's own sockets have names of 36."""
    return tempfile.gettempdir() if len(os.fsencode(tempfile.gettempdir())) < 64 else "/tmp"


def _environment(settings: Settings) -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("TURNBRIDGE_")}
    defaults = {"VLLM_MAX_STOP_STRINGS": "1024"}  # vLLM takes 4, and harnesses send more
    defaults["VLLM_RPC_BASE_PATH"] = _socket_folder()
    flags = read_flags(settings.engine_args)
    if "--enable-lora" in flags and {"--api-server-count", "--data-parallel-size"}.isdisjoint(flags):
        defaults["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"  # with several API servers, vLLM would refuse to start
    return (
        defaults
        | inherited
        | hub_token(settings.engine_args)
        | {
            "VLLM_API_KEY": settings.engine_api_key or "",  # not a flag, which every user of the machine could read
            "VLLM_SERVER_DEV_MODE": "1",  # the weight routes; without --engine-port, only our user can reach them
            "VLLM_NO_USAGE_STATS": "1",
            "PYTHONUNBUFFERED": "1",
        }
    )


def _describe_exit(status: int, output: Iterable[_Line]) -> str:
    if status < 0:
        hint = ", as happens when memory runs out" if -status == signal.SIGKILL else ""
        return f"vLLM was ended by signal {-status} ({signal.strsignal(-status)}){hint}"
    since = time.monotonic() - _CAUSE_SECONDS
    cause = " ".join(line.text.strip() for line in _cause([line for line in output if line.time > since]))
    if re.search("unrecognized arguments:.* --enable-scale-out", cause):
        cause += f". {NEEDS_NEWER}"
    return f"vLLM exited with status {status}" + (f": {cause}" if cause else "")


def _cause(lines: list[_Line]) -> list[_Line]:
    errors = [index for index, line in enumerate(lines) if _ERROR.match(line.text)]
    if not errors:
        return lines[-3:]
    last = errors[-1]
    if _POINTS_ELSEWHERE.search(lines[last].text):
        # The API server's own earlier errors are those of single requests.
        last = next((index for index in reversed(errors) if lines[index].process != lines[last].process), last)
    # pydantic gives the reason on the lines after its count of errors.
    return lines[last : last + (3 if "validation error" in lines[last].text else 1)]
