PYTHON ?= python3
VENV ?= .venv
MODEL ?= ibm-granite/granite-3.1-1b-a400m-instruct
# Empty serves the model as it is.
QUANTIZATION ?= nvfp4
ARGS ?=
BIN := $(VENV)/bin

.PHONY: serve test test-slow lint

serve: $(VENV)/.installed
	$(BIN)/nibble serve "$(MODEL)" $(if $(QUANTIZATION),--quantization $(QUANTIZATION)) $(ARGS)

test: $(VENV)/.installed-dev
	$(BIN)/pytest -n 2 --dist loadfile -m "not slow" $(ARGS)

test-slow: $(VENV)/.installed-dev
	$(BIN)/pytest -n 2 --dist loadfile -m slow $(ARGS)

# mypy and import-linter do not follow an editable install's mapping, so they read a folder of links.
lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p build/typing/nibble
	for part in configs engine kernels server; do ln -sfn ../../../$$part build/typing/nibble/$$part; done
	PYTHONPATH=build/typing $(BIN)/lint-imports --no-logo
	$(BIN)/mypy -p nibble

$(VENV)/.installed: pyproject.toml constraints.txt
	@test -x $(BIN)/pip || $(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or \
		sys.exit("Nibble needs Python 3.11 or later. Name one: make PYTHON=python3.12 ...")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -c constraints.txt -e .
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(BIN)/pip install -c constraints.txt -e ".[dev]"
	touch $@
