"""The Python client. It shares the service's wire types, and imports nothing else of it."""

from turnbridge.client.async_client import AsyncClient, AsyncRollout
from turnbridge.client.groups import Group
from turnbridge.client.parts import audio_part, image_part, system, tool_result, user, video_part
from turnbridge.client.samples import FormatWarning, IncompleteExport, Sample, Turn
from turnbridge.client.sync_client import Client, Rollout
from turnbridge.client.teacher import AsyncTeacher, Teacher, TeacherScores
from turnbridge.client.transport import ConnectionFailed, UnexpectedReply
from turnbridge.errors import BridgeError
from turnbridge.wire.tokens import TurnDelta

__all__ = [
    "AsyncClient",
    "AsyncRollout",
    "AsyncTeacher",
    "BridgeError",
    "Client",
    "ConnectionFailed",
    "FormatWarning",
    "Group",
    "IncompleteExport",
    "Rollout",
    "Sample",
    "Teacher",
    "TeacherScores",
    "Turn",
    "TurnDelta",
    "UnexpectedReply",
    "audio_part",
    "image_part",
    "system",
    "tool_result",
    "user",
    "video_part",
]
