# Sourced by the other scripts. tests/support/paths.py names the same folders.
set -euo pipefail
unset PYTHONDONTWRITEBYTECODE # torch and vLLM start many times faster from bytecode

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd -P)
CACHE=${XDG_CACHE_HOME:-$HOME/.cache}/turnbridge
ENGINE=${TURNBRIDGE_CPU_ENGINE:-$CACHE/cpu-engine}
UV_VERSION=0.14.0

say() { echo "==> $*" >&2; }

fail() {
    echo "${0##*/}: $*" >&2
    exit 1
}

have() { command -v "$1" >/dev/null; }

# Prints the path of $PYTHON, or else of the oldest supported Python on PATH, which the pins are resolved for.
find_python() {
    local name
    for name in ${PYTHON:-python3.11 python3.12 python3.13 python3.14 python3}; do
        "$name" -c 'import ensurepip, sys; assert sys.version_info >= (3, 11); print(sys.executable)' 2>/dev/null && return
    done
    fail "no Python 3.11 or later with its venv module was found (Debian: apt install python3-venv). Set PYTHON to name one."
}

# make_venv FOLDER: a virtual environment with uv in it.
make_venv() {
    "$1/bin/python" -m uv --version &>/dev/null && return
    local python
    python=$(find_python)
    "$python" -m venv "$1"
    "$1/bin/python" -m pip install --quiet --disable-pip-version-check "uv==$UV_VERSION"
}

# install_into FOLDER ARGUMENTS...: `uv pip install`, from the checkout's root.
install_into() {
    "$1/bin/uv" pip install --quiet --directory "$ROOT" --python "$1/bin/python" "${@:2}"
}

# install_project ARGUMENTS...: the checkout in .venv, at the pinned versions.
install_project() {
    say "Installing turnbridge into .venv"
    make_venv "$ROOT/.venv"
    install_into "$ROOT/.venv" --constraints scripts/pins.txt --editable . "$@"
}
