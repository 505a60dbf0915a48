PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
PUBLISHERS := .venv/publishers
VLLM ?= $(HOME)/.cache/forerun/vllm-0.36.0
SGLANG ?= $(HOME)/.cache/forerun/sglang-1.0.1

.PHONY: demo test test-publishers test-torchao test-hosts test-vllm test-sglang architectures lint gpu-check gpu-check-full gpu-prepare

demo: $(INSTALLED)
	$(BIN)/python examples/demo.py

test: $(INSTALLED)
	$(BIN)/pytest -n 2

# Drafters that their publishers' own code builds, saves and runs.
test-publishers: $(PUBLISHERS)/installed
	$(BIN)/pytest tests/publishers

# Kept apart, as transformers imports torchao in every process that can find it, which takes seconds.
test-torchao: $(INSTALLED)
	$(BIN)/pip install --no-deps --upgrade --target .venv/torchao torchao==0.18.0
	PYTHONPATH=.venv/torchao $(BIN)/pytest tests/families/test_quantised_targets.py -k torchao

# The plug-ins inside the real engines. Each is set up once, in an environment of its own.
test-hosts: test-vllm test-sglang

test-vllm: $(INSTALLED)
	$(BIN)/python tests/hosts/setup_vllm.py $(VLLM)
	$(VLLM)/bin/python -m pytest tests/hosts

test-sglang: $(INSTALLED)
	$(BIN)/python tests/hosts/setup_sglang.py $(SGLANG)
	$(SGLANG)/bin/python -m pytest tests/hosts

# Compiles every kernel for each generation of GPU, which is too slow for `make test`.
architectures: $(INSTALLED)
	$(BIN)/pytest -n 2 -m architectures tests/kernels/test_architectures.py

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The checks build no environment, so that they run offline: with .venv if there is one.
OFFLINE := PYTHONPATH=src:$$PYTHONPATH $(or $(wildcard $(BIN)/python),$(PYTHON))
GPU_CHECK = $(OFFLINE) -m benchmarks.gpu_check $(PART) $(if $(OUT),--out "$(OUT)") \
	$(if $(MINUTES),--minutes $(MINUTES))

gpu-check:
	$(GPU_CHECK)

gpu-check-full:
	$(GPU_CHECK) --full

gpu-prepare: $(INSTALLED)
	$(BIN)/python -m benchmarks.offline $(if $(GPU_PYTHON),--python-version $(GPU_PYTHON))

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install torch==2.13.0 --editable '.[dev]'
	touch $@

$(PUBLISHERS)/installed: tests/publishers/requirements.txt $(INSTALLED)
	rm -rf $(PUBLISHERS)
	$(BIN)/pip install --no-deps --no-compile --target $(PUBLISHERS) --requirement $<
	touch $@
