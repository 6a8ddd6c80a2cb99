"""The routes for harnesses that resend their whole history, in OpenAI's and Anthropic's forms."""

from turnbridge.api.dialects.routes import ROUTES

__all__ = ["ROUTES"]
