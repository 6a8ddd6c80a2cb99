"""Plug-ins for trainers. Each module imports its own trainer, so import only the one that you use."""

from turnbridge.trainers.episode import Episode, Row, play

__all__ = ["Episode", "Row", "play"]
