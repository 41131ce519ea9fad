#!/bin/sh
# Installs a wheel, or any other requirement, into a new venv outside the checkout, and has it serve
# the default model on two ranks: sh scripts/check-install.sh dist/aioinfer-*.whl
set -eu

project=$(cd "$(dirname "$0")/.." && pwd)
place=$(mktemp -d)
server=
trap '[ -z "$server" ] || kill "$server" 2>/dev/null; rm -rf "$place"' EXIT
unset PYTHONPATH

"$project/.venv/bin/python" -m venv "$place/venv"
"$place/venv/bin/pip" install --quiet --disable-pip-version-check \
    --constraint "$project/constraints.txt" "$@"
cd "$place"

fail() {
    cat log >&2
    echo "error: $*" >&2
    exit 1
}

: >log
venv/bin/aioinfer serve --device cpu -pp 2 --port 0 2>log &
server=$!
until url=$(sed -n 's/.*Ready at \([^ ]*\) .*/\1/p' log) && [ -n "$url" ]; do
    kill -0 "$server" 2>/dev/null || fail "the server did not start" # it holds its own deadline
    sleep 0.2
done

ask() { curl --silent --max-time 60 --noproxy '*' "$@"; }
ask "$url/v1/completions" -d '{"prompt": "The capital of France is", "temperature": 0}' |
    grep -q '"text":" Paris' || fail "the reply is wrong"
ask "$url/" | grep -q '</html>' || fail "the console is missing"
! grep -q 'WARNING' log || fail "the server warned, perhaps of missing C sources"
for file in py.typed kernels/triton/tiles.json; do
    ls venv/lib/python*/site-packages/aioinfer/$file >/dev/null || fail "$file is missing"
done

kill "$server"
wait "$server" || fail "the server did not stop cleanly"
server=
echo "$(venv/bin/aioinfer --version) serves from $*"
