#!/bin/sh
# The Dockerfile's install step, with the checkout at /src.
set -eu

# An environment of its own, kept off PATH, leaves vLLM's packages and its `python3` as they were.
python3 -m venv /opt/turnbridge
/opt/turnbridge/bin/pip install --no-cache-dir --constraint /src/scripts/pins.txt /src
ln -s /opt/turnbridge/bin/turnbridge /usr/local/bin/turnbridge
install -m 644 /src/deploy/healthcheck.py /opt/turnbridge/

# Group 0 may write, so any user id will do. A new volume takes over these permissions.
install -d -m 770 /data /cache
