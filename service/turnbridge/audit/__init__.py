"""Proves stored samples by sending them through the engine again: a route, a command, and their report."""
