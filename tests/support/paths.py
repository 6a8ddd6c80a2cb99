"""Where the scripts put what the tests need. `scripts/common.sh` names the same folders."""

import os
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "turnbridge"

# Built by scripts/build-engine.
ENGINE = Path(os.environ.get("TURNBRIDGE_CPU_ENGINE") or CACHE / "cpu-engine")
ENGINE_COMMAND = ENGINE / "vllm"
ENGINE_PYTHON = ENGINE / "venv/bin/python"
MODELS = ENGINE / "models"
TEMPLATES = ENGINE / "templates"

# Installed by scripts/install-test-tools.
TOOLS = CACHE / "tools/bin"
PYTHON314 = TOOLS / "python3.14"
