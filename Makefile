PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
BACKENDS := $(abspath $(VENV))/backends

.PHONY: demo test test-backends lint install

demo: install
	$(BIN)/grpoctl demo $(ARGS)

# Three workers keep two cores busy, as many tests wait for a sandbox or a time limit.
test: $(VENV)/.dev
	$(BIN)/pytest -q -n 3 --dist worksteal $(ARGS)

# Slow: real vLLM and OpenEnv servers, and Unsloth's source.
test-backends: $(VENV)/.dev $(BACKENDS)/.installed
	VLLM_COMMAND=$(BACKENDS)/vllm/bin/vllm VLLM_CPU_KVCACHE_SPACE=2 UNSLOTH_WHEELS=$(BACKENDS)/unsloth \
	OPENENV_PYTHON=$(BACKENDS)/openenv/bin/python $(BIN)/pytest -q -s tests/backends tests/envs/openenv $(ARGS)

$(BACKENDS)/.installed: tests/backends/install
	bash $< $(BACKENDS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(VENV)/.installed

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet -c constraints.txt -e .
	touch $@

$(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@ $(VENV)/.installed
