"""A verifiers environment for the tests: a picture in the prompt, and another in a later turn.

Its harness runs in this process, since verifiers' own install their dependencies as they start.
"""

import aiohttp
import verifiers.v1 as vf
from PIL import Image
from verifiers.v1.dialects.chat import message_to_wire
from verifiers.v1.runtimes import ProgramResult
from verifiers.v1.utils.image import image_data_url

__all__ = ["TilesEnv", "TilesHarness", "TilesTaskset"]

CONFIG = {"taskset": {"id": __name__}, "agent": {"runtime": {"type": "subprocess"}}}
SCRIPTS = {}
"""By prompt: an `async def script(post)` that the harness runs in place of its one call."""


def tile(colour, size):
    picture = vf.ImageUrlSource(url=image_data_url(Image.new("RGB", size, colour)))
    return vf.UserMessage(content=[vf.ImageUrlContentPart(image_url=picture), vf.TextContentPart(text="Its colour?")])


class TilesHarness(vf.Harness[vf.HarnessConfig]):
    APPENDS_SYSTEM_PROMPT = SUPPORTS_RESUME = True
    EXECUTES_CODE = NEEDS_CONTAINER = False

    async def launch(self, ctx, trace, runtime, endpoint, secret, mcp_urls, data):
        async def post(route="chat/completions", **body):
            headers = {"Authorization": f"Bearer {secret}", "x-api-key": secret}
            async with aiohttp.request("POST", f"{endpoint}/{route}", json=body, headers=headers) as response:
                if response.status != 200:
                    raise RuntimeError(f"{response.status}: {await response.text()}")
                return await (response.text() if body.get("stream") else response.json())

        system, prompt = self.resolve_prompt(data)
        if isinstance(prompt, str) and prompt in SCRIPTS:
            await SCRIPTS[prompt](post)
        else:
            messages = [vf.UserMessage(content=prompt)] if isinstance(prompt, str) else prompt
            messages = [vf.SystemMessage(content=system), *messages] if system else messages
            await post(messages=[message_to_wire(message) for message in messages], stream=True, temperature=0.1)
        return ProgramResult(0, "", "")


class TilesTask(vf.Task[vf.TaskData, vf.State, vf.TaskConfig]):
    @vf.reward(weight=1.0)
    async def by_place(self, trace: vf.Trace) -> float:
        return self.data.idx + trace.num_turns / 10


class TilesEnv(vf.SingleAgentEnv):
    async def run(self, task, agents):
        async with agents.agent.interaction(task) as interaction:
            await interaction.turn()
            if not isinstance(task.data.prompt, str):
                await interaction.turn([tile("blue", (64, 128))])


class TilesTaskset(vf.Taskset[TilesTask, vf.TasksetConfig]):
    def load(self):
        for colour in ("red", "green"):
            data = vf.TaskData(idx=0, prompt=[tile(colour, (96, 64))], system_prompt="Name each tile's colour.")
            yield TilesTask(data, self.config.task)
