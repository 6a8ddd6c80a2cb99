"""Where the scripts put what the tests need. `scripts/common.sh` names the same folders."""

import os
import shutil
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


def tool(name):
    """The path of a program that an `extra` test needs. Without it the test fails, and says what to do."""
    found = shutil.which(name, path=os.pathsep.join([str(TOOLS), *os.get_exec_path(), "/usr/sbin"]))
    if not found:
        raise FileNotFoundError(f"{name} is missing: run scripts/install-test-tools")
    return Path(found)
