# `make demo` and `make test` do all set-up. Add UV_TORCH_BACKEND=cpu to leave out torch's GPU libraries.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
PYTEST := $(BIN)/pytest -q --numprocesses 2 --dist loadfile

.PHONY: install demo test slow lint docs

install: $(INSTALLED)

demo: install
	$(BIN)/lowtide demo $(ARGS)

test: install
	$(PYTEST) $(ARGS)

slow: install
	$(PYTEST) -m slow $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: install
	$(BIN)/lowtide config reference > docs/settings.md

$(BIN)/uv:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Lowtide needs Python 3.11 or later: try make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet uv

$(INSTALLED): pyproject.toml $(BIN)/uv
	$(BIN)/uv pip install --python $(BIN)/python --compile-bytecode --editable '.[dev]'
	@echo "Compiling the numerical kernels, once (a minute or two)."
	$(BIN)/python -m streams.precompile
	@touch $@
