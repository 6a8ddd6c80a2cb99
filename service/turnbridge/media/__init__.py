"""Ordered intake of messages and their inline media."""
