"""Runs turns and rollouts: the glue between the renderer, the core, the engine and the store."""
