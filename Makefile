# `make up` and `make test` need only Python. They install the rest into .venv, at the versions in constraints.txt.
#
#   make up ARGS="--port 8001"    options for `tailrace up`, or for pytest
#   make up ENGINE=vllm           install vLLM instead of transformers alone

PYTHON ?= python3
ENGINE ?= transformers
ARGS ?=

VENV := .venv
UV := .venv-uv/bin/uv
UV_REQUIREMENT := $(shell grep '^uv==' constraints.txt)
INSTALL := $(UV) pip install --python $(VENV) --constraints constraints.txt
SOURCES := pyproject.toml constraints.txt

# Trust what the machine trusts, as pip does.
export UV_SYSTEM_CERTS ?= 1
export UV_COMPILE_BYTECODE ?= 1

.PHONY: up test lint format install constraints

up: $(VENV)/.has-$(ENGINE)
	@exec $(VENV)/bin/tailrace up $(ARGS)

test: install
	$(VENV)/bin/pytest --numprocesses 3 --dist loadgroup --no-loadscope-reorder $(ARGS)

lint: install
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/lint-imports
	$(VENV)/bin/mypy

format: install
	$(VENV)/bin/ruff check --fix-only .
	$(VENV)/bin/ruff format .

install: $(VENV)/.has-$(ENGINE) $(VENV)/.tools

# Keeps the pins that still fit. ARGS="--upgrade-package NAME" moves one.
constraints: | $(UV)
	$(UV) pip compile pyproject.toml --quiet --all-extras --group test --group lint --universal \
		--python-version 3.11 --no-annotate --custom-compile-command "make constraints" \
		--output-file constraints.txt $(ARGS)

$(VENV)/.has-%: $(SOURCES) | $(UV) $(VENV)/pyvenv.cfg
	$(INSTALL) --editable ".[$*]"
	@touch $@

$(VENV)/.tools: $(SOURCES) | $(UV) $(VENV)/pyvenv.cfg
	$(INSTALL) --editable ".[parquet,msk]" --group test --group lint
	@touch $@

# uv picks a Python that the project supports, and fetches one if the machine has none.
$(VENV)/pyvenv.cfg: | $(UV)
	$(UV) venv --quiet --allow-existing $(VENV)

# Debian's Python comes without the means to make a venv, or without pip, so try each way in turn.
$(UV):
	@echo "Installing uv into .venv-uv"
	@if $(PYTHON) -m venv .venv-uv >/dev/null 2>&1; then \
		.venv-uv/bin/python -m pip install --quiet "$(UV_REQUIREMENT)"; \
	elif $(PYTHON) -m pip --version >/dev/null 2>&1; then \
		rm -rf .venv-uv && $(PYTHON) -m pip install --quiet --target .venv-uv "$(UV_REQUIREMENT)"; \
	elif command -v uv >/dev/null; then \
		mkdir -p $(@D) && ln -sf "$$(command -v uv)" $@; \
	else \
		echo "$(PYTHON) has neither venv nor pip. On Debian or Ubuntu: apt install python3-venv" >&2; exit 1; \
	fi
