"""The HTTP service. `server.py` takes each request through the checks, and `turns.py` answers a turn."""
