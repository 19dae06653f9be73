PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PINNED := .venv-pinned

# Beside an installed TensorRT-LLM, use it and the versions that it came with.
HAS_TRTLLM := $(shell $(PYTHON) -c "from importlib.util import find_spec; print('yes' if find_spec('tensorrt_llm') else '')")
VENV_FLAGS := $(if $(HAS_TRTLLM),--system-site-packages)
CONSTRAINTS := $(if $(HAS_TRTLLM),,-c constraints.txt)

# Each worker starts with whole files, so few of a module's fixtures are made twice.
WORKERS := -n 2 --dist worksteal
OFFLINE := not gpu and not hub

.PHONY: test test-slow test-pinned test-hub test-gpu lint demo bench bytecode setup setup-pinned

test: bytecode
	$(BIN)/pytest -q $(WORKERS) -m '$(OFFLINE) and not slow' $(ARGS)

test-slow: bytecode
	$(BIN)/pytest -q $(WORKERS) -m '$(OFFLINE) and slow' $(ARGS)

test-pinned: bytecode setup-pinned
	LLMCONV_OTHER_PYTHON="$(abspath $(BIN))/python" \
		$(PINNED)/bin/pytest -q $(WORKERS) -m '$(OFFLINE) and not any_libraries' $(ARGS)

test-hub: setup
	$(BIN)/pytest -m hub $(ARGS)

test-gpu: setup
	$(BIN)/pytest -m gpu tests/test_gpu.py $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

demo: setup out/demo/adapter/adapter_config.json
	$(BIN)/llmconv run recipes/demo.yaml --until merge > /dev/null
	$(BIN)/python demo/show_answers.py out/demo/merged
	$(BIN)/llmconv run recipes/demo.yaml

out/demo/adapter/adapter_config.json: demo/train_adapter.py | setup
	$(BIN)/python demo/train_adapter.py $(@D)

bench: setup
	$(BIN)/python benchmarks/run.py $(ARGS)
	$(BIN)/python benchmarks/validation.py $(ARGS)

# Where PYTHONDONTWRITEBYTECODE is set, each of hundreds of processes would compile llmconv anew.
bytecode: setup
	$(BIN)/python -m compileall -q src

setup: $(VENV)/.installed
setup-pinned: $(PINNED)/.installed

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV_FLAGS) $(VENV)
	$(BIN)/python -m pip install --quiet $(CONSTRAINTS) --editable '.[dev,mpi]'
	touch $@

$(PINNED)/.installed: pyproject.toml constraints-trtllm.txt
	$(PYTHON) -m venv $(PINNED)
	$(PINNED)/bin/python -m pip install --quiet -c constraints-trtllm.txt --editable '.[dev,mpi]'
	touch $@
