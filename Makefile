PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
BACKENDS := $(abspath $(VENV))/backends

.PHONY: demo test test-capped test-backends lint install

demo: install
	$(BIN)/grpoctl demo $(ARGS)

# Three workers keep two cores busy, as many tests wait for a sandbox or a time limit.
test: $(VENV)/.dev
	$(BIN)/pytest -q -n 3 --dist worksteal $(ARGS)

# The tests that lean most on transformers, TRL and datasets, under the older versions that two extras force.
CAPPED := tests/models/test_network.py tests/models/test_adapters.py tests/rollout/test_tool_calls.py \
	tests/phases/weights/test_architectures.py
CAPPED_vllm := $(CAPPED)
CAPPED_unsloth := $(CAPPED) tests/models/test_rows.py tests/models/test_cpu_passes.py tests/rollout/test_samplers.py \
	tests/learning/test_against_trl.py tests/inputs/test_rows.py tests/phases/weights/test_export.py

test-capped: test-capped-unsloth test-capped-vllm

# The plug-ins that are left out would be looked for in the shadowed versions too.
test-capped-%: $(VENV)/.dev $(VENV)/capped/%/.installed
	PYTHONPATH=$(abspath $(VENV))/capped/$* $(BIN)/pytest -q --disable-plugin-autoload $(CAPPED_$*) $(ARGS)

.PRECIOUS: $(VENV)/capped/%/.installed
$(VENV)/capped/%/.installed: tests/capped/%.txt | $(BIN)/python
	rm -rf $(@D)
	$(BIN)/python -m pip install --quiet --no-deps --no-compile --target $(@D) -r $<
	touch $@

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
