# Sourced from the project's root: creates .venv, installs minigpt with $extras, and puts it first on PATH.

is_supported() { "$1" -c 'import sys; sys.exit(sys.version_info < (3, 15))'; }

# uv installs no bytecode, so without a cache every process would compile torch again.
unset PYTHONDONTWRITEBYTECODE

if [ ! -d .venv ]; then
    python=${PYTHON:-$(command -v python3.15 || command -v python3 || command -v python)}
    if ! is_supported "$python"; then
        echo "minigpt needs Python 3.15 or later. Name one with PYTHON=/path/to/python." >&2
        exit 2
    fi
    "$python" -m venv .venv || { rm -rf .venv; exit 2; }
fi
PATH="$PWD/.venv/bin:$PWD/.venv/Scripts:$PATH"
if ! is_supported python; then
    echo ".venv has a Python older than 3.15. Delete .venv and run this command again." >&2
    exit 2
fi

install_project() {
    python -m uv pip install --quiet --system-certs --python .venv \
        --constraints scripts/constraints.txt --editable ".$extras" "$@"
}

expected=$(cat pyproject.toml scripts/constraints.txt | cksum)
if [ "$(cat ".venv/installed$extras" 2>/dev/null)" != "$expected" ]; then
    echo "Installing minigpt$extras into .venv ..." >&2
    python -m pip install --quiet --constraint scripts/constraints.txt uv
    # PyTorch's index has a build for each GPU driver, and one without the 3 GB of CUDA packages.
    if ! install_project --torch-backend auto 2>/dev/null; then
        echo "Could not install from PyTorch's index. Using PyPI, whose torch includes CUDA on Linux." >&2
        install_project
    fi
    echo "$expected" > ".venv/installed$extras"
fi
