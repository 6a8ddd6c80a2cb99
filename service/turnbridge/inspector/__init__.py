"""The Inspector at `/ui`: its page, and the read-only routes behind it."""
