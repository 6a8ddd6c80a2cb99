"""Spoken replies, from a vllm-omni with the project's plug-in. A turn without `speech` runs none of this.

- `plan.py`: what a turn asks of the engine's talker.
- `reply.py`: the talker's reply, checked, as files for the store and back.
- `chat.py`: OpenAI's spelling of all this.
"""
