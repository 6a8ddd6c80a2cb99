"""Before an engine gets turns, one tiny item of each modality goes through it and through a turn's own checks."""

import asyncio
import hashlib
import io
import logging
import secrets
import wave
from collections import defaultdict
from contextlib import suppress
from importlib.resources import files

import numpy as np
from PIL import Image

from turnbridge.chat import Attachment, Message, Modality, Setup
from turnbridge.engine.answers import read_chunk
from turnbridge.engine.errors import PAUSED, UNREACHABLE, caller_error, explain
from turnbridge.engine.probe import PROBE_HEADERS, one_token
from turnbridge.engine.protocol import GENERATE, ONE_TOKEN, EngineInfo, Refusal, write_request
from turnbridge.engine.sockets import EngineHttp
from turnbridge.errors import BridgeError, ContextLengthExceeded, EngineGlitch, UnsupportedContent
from turnbridge.logs import fields
from turnbridge.media import MediaFile
from turnbridge.render import Renderer
from turnbridge.rollout.tree import Branch
from turnbridge.turn.completion import Completion
from turnbridge.turn.plan import Plan, SpecialTokens

log = logging.getLogger(__name__)

_BACKOFF = (0.1, 0.5)
"""Seconds to wait before each further try, after a server error."""
_MAX_DEATHS = 3
"""An item that kills the engine must not be sent to it after every restart."""


def tiny_file(modality: Modality, number: int = 0) -> MediaFile:
    """The smallest that every model's processor takes. Each number gives another image or tone."""
    file = io.BytesIO()
    if modality == "image":
        Image.radial_gradient("L").resize((128 + 32 * number, 128)).convert("RGB").save(file, "png")
    elif modality == "audio":
        with wave.open(file, "wb") as sound:
            sound.setparams((1, 2, 16_000, 0, "NONE", ""))
            sound.writeframes((8000 * np.sin(np.arange(16_000) * (2 + number) / 10)).astype("<i2").tobytes())
    else:  # four teal frames of H.264, which every one of vLLM's decoders reads
        file.write(files(__package__).joinpath("trial.mp4").read_bytes())
    mime = {"image": "image/png", "audio": "audio/wav", "video": "video/mp4"}[modality]
    return MediaFile(hashlib.sha256(file.getvalue()).hexdigest(), mime, file.getvalue())


class MediaTrial:
    """One engine's trials. A verdict holds for one run of the engine's process."""

    def __init__(self, renderer: Renderer, url: str) -> None:
        self._renderer, self._url = renderer, url
        self._run: str | None = None
        self._verdicts: dict[Modality, str | None] = {}
        """Why each is off, or None if it passed. A server error may pass, so it gives no verdict."""
        self._unanswered: dict[Modality, set[str]] = defaultdict(set)
        """The runs that were sent an item since the last answer to one."""

    @property
    def has_doubts(self) -> bool:
        return self._verdicts.keys() != self._renderer.modalities

    async def media_off(self, http: EngineHttp, info: EngineInfo) -> dict[Modality, str]:
        """Why each modality that fails does. If the engine fails as a whole, this raises `EngineFailure`."""
        run = info.started_at or secrets.token_hex(8)
        if run != self._run:
            self._run, self._verdicts = run, {}
        off = {}
        for modality in sorted(self._renderer.modalities):
            if modality in self._verdicts:
                cause = self._verdicts[modality]
            else:
                cause = await self._judge(http, info, modality, run)
                if cause and cause != info.media_off.get(modality):
                    log.warning("modality turned off", extra=fields(engine=self._url, modality=modality, cause=cause))
                elif not cause and modality in info.media_off:
                    log.info("modality turned on", extra=fields(engine=self._url, modality=modality))
            if cause:
                off[modality] = cause
        return off

    async def _judge(self, http: EngineHttp, info: EngineInfo, modality: Modality, run: str) -> str | None:
        unanswered, cause = self._unanswered[modality], None
        if len(unanswered - {run}) >= _MAX_DEATHS:
            cause = f"The engine went down {_MAX_DEATHS} times while it had one. Restart turnbridge to try again."
        else:
            log.info("trying a modality", extra=fields(engine=self._url, modality=modality))
            unanswered.add(run)
            try:
                await self._send_patiently(http, info, modality)
            except ContextLengthExceeded:
                pass  # which shows nothing about the modality, and a turn's own error will be as clear
            except EngineGlitch as glitch:
                await one_token(http, self._renderer, info.model)  # or else the modality is not at fault
                unanswered.clear()
                return f"{glitch.message} It is tried again every minute."
            except BridgeError as error:
                cause = ": ".join([error.message, *getattr(error, "__notes__", ())])
                if needed := self._renderer.engine_flags:
                    cause += f" An engine for this checkpoint needs {' '.join(needed)}."
            except Refusal as refusal:
                if refusal.status in PAUSED:
                    unanswered.clear()
                raise
            unanswered.clear()
        self._verdicts[modality] = cause
        return cause

    async def _send_patiently(self, http: EngineHttp, info: EngineInfo, modality: Modality) -> None:
        for seconds in _BACKOFF:
            with suppress(EngineGlitch):
                await self._send(http, info, modality)
                return
            await asyncio.sleep(seconds)
        await self._send(http, info, modality)

    async def _send(self, http: EngineHttp, info: EngineInfo, modality: Modality) -> None:
        renderer, file = self._renderer, tiny_file(modality)
        item = Attachment(modality, file.hash)
        if ("user", modality) not in renderer.abilities.media:
            return
        try:
            tail = renderer.render(Setup(), [Message("user", ("Here:", item, "What is it?"))], None, max_tokens=2**31)
        except UnsupportedContent:  # some templates take media only before the text
            tail = renderer.render(Setup(), [Message("user", (item, "What is it?"))], None, max_tokens=2**31)
        special = SpecialTokens.of(renderer)
        completion = Completion(
            Plan(branch=Branch(Setup()), tail=tail, sampling=ONE_TOKEN, special=special, engine=info), renderer.decode
        )
        generation = completion.next_generation()
        # Under a new name, the file cannot be answered from a cache, and leaves nothing there that a turn could get.
        body = write_request(generation.request, {file.hash: file.url}, {"model": info.model}, secrets.token_hex(8))
        try:
            chunk = read_chunk(await http.fetch(GENERATE, body, PROBE_HEADERS), generation.request)
        except Refusal as refusal:
            if refusal.status in (*PAUSED, *UNREACHABLE):
                raise
            error = caller_error(refusal, [item], None)
            if isinstance(error, ContextLengthExceeded | UnsupportedContent):
                raise error from refusal
            is_final = refusal.status in (400, 422)
            raise (UnsupportedContent if is_final else EngineGlitch)(explain(refusal)) from refusal
        if chunk.finish_reason == "abort":
            raise Refusal(503, "the request was aborted")
        generation.add(chunk)
        completion.accept(generation)
