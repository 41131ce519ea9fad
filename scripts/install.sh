#!/bin/sh
# Brings .venv up to date, and does nothing if it is. With `dev`, adds the test and lint tools.
set -eu
cd "$(dirname "$0")/.."

extra=${1:-}
cuda_12_index=https://download.pytorch.org/whl/cu126

fail() {
    echo "error: $*" >&2
    exit 1
}

new_enough() {
    "$1" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null
}

find_python() {
    if [ -n "${PYTHON:-}" ]; then set -- "$PYTHON"; else set -- python3 python3.13 python3.12 python3.11; fi
    for python; do
        if new_enough "$python"; then return; fi
    done
    fail "aioinfer needs Python 3.11 or later, and $1 is $("$1" --version 2>&1 || true)." \
        "Install a newer one, and name it if need be: make serve PYTHON=/path/to/python3.12"
}

create_venv() {
    find_python
    if ! "$python" -c 'import ensurepip, venv' 2>/dev/null; then
        name=$("$python" -c 'import sys; print("python%d.%d" % sys.version_info[:2])')
        fail "$python lacks its venv module. On Debian or Ubuntu: apt install $name-venv"
    fi
    "$python" -m venv .venv
}

# The whole part of the first GPU's figure, or nothing if there is no working driver to ask.
ask_gpu() {
    timeout 30 nvidia-smi --query-gpu="$1" --format=csv,noheader 2>/dev/null |
        sed -n '1s/^\([0-9][0-9]*\)\..*/\1/p'
}

has_package() {
    for found in .venv/lib/python*/site-packages/$1.dist-info; do
        if [ -d "$found" ]; then return; fi
    done
    return 1
}

# torch's default build is for CUDA 13, which needs driver 580.
torch=$(sed -n 's/^torch==//p' constraints.txt)
driver=$(ask_gpu driver_version)
if [ -n "$driver" ] && [ "$driver" -lt 580 ]; then
    capability=$(ask_gpu compute_cap)
    if [ "${capability:-0}" -ge 10 ]; then
        fail "NVIDIA driver $driver needs torch's CUDA 12.6 build, which has no code for" \
            "Blackwell GPUs. Install driver 580 or later."
    fi
    build="torch-$torch+cu126"
    set -- "torch==$torch+cu126" --extra-index-url "$cuda_12_index"
else
    build="torch-$torch*"
    set --
fi

# By content, since a checkout changes times. The folder counts because the install points at it.
state=$({ pwd -P; cat pyproject.toml constraints.txt; } | cksum)
stamp=.venv/.installed${extra:+-$extra}
if [ -x .venv/bin/python ] && has_package "$build" && [ "$(cat "$stamp" 2>/dev/null)" = "$state" ]; then
    exit 0
fi

if [ -e .venv/bin/python ] || [ -L .venv/bin/python ]; then
    new_enough .venv/bin/python ||
        fail "The Python in .venv is gone or older than 3.11. Delete .venv and run this again."
fi
[ -e .venv/bin/pip ] || create_venv

echo "Installing aioinfer and its dependencies into .venv. The first time takes some minutes." >&2
rm -f .venv/.installed .venv/.installed-dev
.venv/bin/python -m pip install --disable-pip-version-check --constraint constraints.txt \
    --editable ".${extra:+[$extra]}" "$@" >&2 ||
    fail "pip could not install the dependencies, for the reason above. Run this again to resume."
echo "$state" >.venv/.installed
echo "$state" >"$stamp"
