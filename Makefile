# Needs only Python 3.11+ and make. Tools go to .tools/ and packages to .venv/.

PYTHON ?= python3
UV := .tools/uv/bin/uv
BIN := .venv/bin
# --inexact: one target never uninstalls what another installed.
SYNC := $(UV) sync --inexact

export UV_PYTHON_DOWNLOADS := never

.PHONY: help setup serve demo test lint generate bench soak runtime-packages dev-packages all-packages

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z]+:.*## /{printf "  make %-9s %s\n", $$1, $$2}' Makefile

serve: runtime-packages ## Run the server, on its embedded Postgres by default
	@exec $(BIN)/steerq serve $(ARGS)

demo: runtime-packages ## Watch a scripted agent being steered
	@exec $(BIN)/steerq demo $(ARGS)

setup: $(UV) ## Install everything, and update uv.lock if pyproject.toml changed
	$(SYNC) --all-groups

test: dev-packages ## Run every test
	$(BIN)/pytest -n 2 $(ARGS)

lint: dev-packages ## Check style, types, imports, the protos and the generated code
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/buf lint
	$(BIN)/buf format --diff --exit-code
	@scripts/check-breaking
	$(UV) run --quiet --script scripts/generate.py --check
	$(UV) run --quiet --script scripts/reference.py --check

generate: $(UV) ## Regenerate the Python code and docs/api.md from the protos
	$(UV) run --quiet --script scripts/generate.py
	$(UV) run --quiet --script scripts/reference.py

bench: all-packages ## Run the benchmarks; ARGS=--help lists the options
	$(BIN)/python -m tests.benchmarks $(ARGS)

soak: dev-packages ## Check the guarantees under faults; ARGS=--help lists the options
	$(BIN)/python -m tests.faults $(ARGS)

runtime-packages: $(UV)
	@$(SYNC) --frozen --no-default-groups

dev-packages: $(UV)
	@$(SYNC) --frozen

all-packages: $(UV)
	@$(SYNC) --frozen --all-groups

$(UV):
	@scripts/install-uv "$(PYTHON)" .tools/uv
