# make serve [MODEL=name-or-folder] [ARGS="--port 8001"]
# make test [ARGS="-k scheduler"]
# make lint
#
# Each first brings .venv up to date. PYTHON=python3.12 picks the interpreter for a new .venv.

BIN := .venv/bin

.PHONY: serve test lint install install-dev

# With exec, no shell stands between a signal and the server.
serve: install
	@exec $(BIN)/python -m aioinfer $(if $(MODEL),--model "$$MODEL") $(ARGS)

test: install-dev
	$(BIN)/python -m pytest $(ARGS)

lint: install-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install:
	@sh scripts/install.sh

install-dev:
	@sh scripts/install.sh dev
