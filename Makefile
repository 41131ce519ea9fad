# make serve [MODEL=name-or-folder] [ARGS="--port 8001"]
# make test [ARGS="-k scheduler"]
# make test-quick     the part that starts hardly any process
# make test-slow      all the rest: compiling for GPUs, long lifecycles and the benchmarks
# make test-bench     of those, only the benchmarks at toy size and a short chaos run
# make lint
# make wheel          builds dist/aioinfer-*.whl
# make check-wheel    and serves from it, in a new venv
# make check-lowest   likewise, with the lowest versions of the dependencies
#
# Each first brings .venv up to date. PYTHON=python3.12 picks the interpreter for a new .venv.

BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest -n auto --dist worksteal
QUICK := $(addprefix tests/, actors checkpoint engine machine quantization text cli/test_flags.py \
	cli/test_config_file.py http/completions/test_sampling.py http/completions/test_tools.py \
	kernels/test_pointwise.py library/test_calls.py models/test_parity.py) -k "not real"

.PHONY: serve test test-quick test-slow test-bench lint wheel check-wheel check-lowest install install-dev

# With exec, no shell stands between a signal and the server.
serve: install
	@exec $(BIN)/python -m aioinfer $(if $(MODEL),--model "$$MODEL") $(ARGS)

test: install-dev
	$(PYTEST) --ignore tests/bench -m "not slow and not offline" $(ARGS)

test-slow: install-dev
	$(PYTEST) -m "slow or offline" $(ARGS)

test-quick: install-dev
	$(PYTEST) $(QUICK) -m "not slow and not offline" $(ARGS)

test-bench: install-dev
	$(PYTEST) tests/bench $(ARGS)

lint: install-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# setuptools would pack whatever an earlier build left in build/.
wheel: install
	rm -rf build dist
	$(BIN)/python -m pip wheel --quiet --disable-pip-version-check --no-deps --wheel-dir dist .

check-wheel: wheel
	sh scripts/check-install.sh dist/aioinfer-*.whl

check-lowest: wheel
	LOWEST=1 sh scripts/check-install.sh dist/aioinfer-*.whl

install:
	@sh scripts/install.sh

install-dev:
	@sh scripts/install.sh dev
