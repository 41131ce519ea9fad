#!/bin/sh
# Installs a wheel, or any other requirement, into a new venv outside the checkout, and has it serve
# the default model on two ranks: sh scripts/check-install.sh dist/aioinfer-*.whl
# It then serves a model that sees beside an embedder, on one port, and runs an offline script.
# With LOWEST=1, the dependencies have the lowest versions that we admit, and not the tested ones.
set -eu

project=$(cd "$(dirname "$0")/.." && pwd)
place=$(mktemp -d)
server=
trap '[ -z "$server" ] || kill "$server" 2>/dev/null; rm -rf "$place"' EXIT
unset PYTHONPATH

"$project/.venv/bin/python" -m venv "$place/venv"
if [ -n "${LOWEST:-}" ]; then
    "$place/venv/bin/python" "$project/scripts/lowest-versions.py"
else
    cat "$project/constraints.txt"
fi >"$place/pins"
"$place/venv/bin/pip" install --quiet --disable-pip-version-check --constraint "$place/pins" "$@"
cd "$place"

fail() {
    cat log >&2
    echo "error: $*" >&2
    exit 1
}

start() {
    : >log
    venv/bin/aioinfer serve --device cpu --port 0 "$@" 2>log &
    server=$!
    until url=$(sed -n 's/.*Ready at \([^ ]*\) .*/\1/p' log) && [ -n "$url" ]; do
        kill -0 "$server" 2>/dev/null || fail "the server did not start" # it holds its own deadline
        sleep 0.2
    done
}

stop() {
    ! grep -q 'WARNING' log || fail "the server warned, perhaps of missing C sources"
    kill "$server"
    wait "$server" || fail "the server did not stop cleanly"
    server=
}

ask() { curl --silent --max-time 120 --noproxy '*' "$@"; }

start -pp 2
ask "$url/v1/completions" -d '{"prompt": "The capital of France is", "temperature": 0}' |
    grep -q '"text":" Paris' || fail "the reply is wrong"
ask "$url/v1/chat/completions" -d '{"messages": [{"role": "user", "content": "Is ice cold?"}],
    "guided_choice": ["Yes."]}' | grep -q '"content":"Yes."' || fail "the chat is wrong"
ask "$url/metrics" | grep -q '^vllm:generation_tokens_total' || fail "the metrics are missing"
ask "$url/" | grep -q '</html>' || fail "the console is missing"
stop

cat >models.yaml <<END
models:
  - model: HuggingFaceTB/SmolVLM-256M-Instruct
    allowed-local-media-path: $place
    mm-processor-kwargs: {do_image_splitting: false}
  - model: sentence-transformers/all-MiniLM-L6-v2
    served-model-name: embedder
END
start --config models.yaml
ask "$url/v1/embeddings" -d '{"model": "embedder", "input": "Hello"}' |
    grep -q '"embedding":\[' || fail "the second model did not answer"
venv/bin/python -c 'from PIL import Image; Image.new("RGB", (64, 64), "red").save("a.png")'
ask "$url/v1/chat/completions" -d '{"temperature": 0, "max_tokens": 16, "messages": [{"role":
    "user", "content": [{"type": "image_url", "image_url": {"url": "file://'"$place"'/a.png"}},
    {"type": "text", "text": "Which colour is this?"}]}]}' |
    grep -qi '"content":"[^"]*red' || fail "the image was not seen"
stop

cat >offline.py <<END
from aioinfer import LLM, SamplingParams

llm = LLM("HuggingFaceTB/SmolLM2-135M-Instruct", device="cpu")
[output] = llm.generate("The capital of France is", SamplingParams(temperature=0, max_tokens=1))
assert output.outputs[0].text == " Paris"
END
venv/bin/python offline.py >log 2>&1 || fail "the offline script failed"
venv/bin/python -c 'import matplotlib.figure, aioinfer.cli.bench' || fail "aioinfer bench is broken"

ls venv/lib/python*/site-packages/aioinfer/py.typed >/dev/null || fail "py.typed is missing"
echo "$(venv/bin/aioinfer --version) serves from $*"
