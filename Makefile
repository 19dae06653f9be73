PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PINNED := .venv-pinned
MODELOPT := .venv-modelopt
COMPRESSOR := .venv-llmcompressor
TRITON := out/triton
PIP_FLAGS ?=
ADAPTER := out/demo/adapter/adapter_config.json

# Beside an installed TensorRT-LLM, use it and the versions that it came with.
HAS_TRTLLM := $(shell $(PYTHON) -c "from importlib.util import find_spec; print('yes' if find_spec('tensorrt_llm') else '')")
VENV_FLAGS := $(if $(HAS_TRTLLM),--system-site-packages)
CONSTRAINTS := $(if $(HAS_TRTLLM),,-c constraints.txt)

# Each worker starts with whole files, so few of a module's fixtures are made twice.
WORKERS := -n 2 --dist worksteal
OFFLINE := not gpu and not hub and not server and not triton and not vllm

.PHONY: test test-slow test-all test-pinned test-hub test-server test-triton test-vllm test-gpu
.PHONY: lint demo bench bench-server bytecode constraints setup setup-pinned

test: bytecode
	$(BIN)/pytest -q $(WORKERS) -m '$(OFFLINE) and not slow' $(ARGS)

test-slow: bytecode
	$(BIN)/pytest -q $(WORKERS) -m '$(OFFLINE) and slow' $(ARGS)

# Both of those in one run, in which a module's quick and slow cases share their fixtures.
test-all: bytecode
	$(BIN)/pytest -q $(WORKERS) -m '$(OFFLINE)' $(ARGS)

test-pinned: bytecode setup-pinned
	LLMCONV_OTHER_PYTHON="$(abspath $(BIN))/python" \
		$(PINNED)/bin/pytest -q $(WORKERS) -m '$(OFFLINE) and not slow and not any_libraries' $(ARGS)

test-hub: setup
	$(BIN)/pytest -m hub $(ARGS)

test-server: setup $(ADAPTER)
	VENV=$(VENV) .ci/test-server $(ARGS)

# Triton's Python backend needs numpy below 2, and the pinned libraries are its container's too.
# The wheel is only unpacked, since the test needs its server and none of its Python.
test-triton: setup-pinned $(TRITON)/pytriton
	LLMCONV_TRITON="$(abspath $(TRITON))/pytriton/tritonserver" \
		$(PINNED)/bin/pytest -q -m triton tests/end_to_end/test_real_triton.py $(ARGS)

$(TRITON)/pytriton: | setup-pinned
	$(PINNED)/bin/python -m pip install --quiet --no-compile --no-deps --target $(TRITON) \
		nvidia-pytriton==0.7.0

# Needs `vllm` on the PATH.
test-vllm: setup $(ADAPTER)
	$(BIN)/pytest -m vllm $(ARGS)

test-gpu: setup
	$(BIN)/pytest -m gpu tests/end_to_end/test_gpu.py $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

demo: setup $(ADAPTER)
	$(BIN)/llmconv run recipes/demo.yaml --until merge > /dev/null
	$(BIN)/python demo/show_answers.py out/demo/merged
	$(BIN)/llmconv run recipes/demo.yaml
	$(BIN)/llmconv compare --adapter-dir out/demo/adapter

$(ADAPTER): demo/train_adapter.py | setup
	$(BIN)/python demo/train_adapter.py $(@D)

bench: setup $(MODELOPT)/.installed $(COMPRESSOR)/.installed
	$(BIN)/python benchmarks/run.py $(ARGS)
	$(BIN)/python benchmarks/validation.py $(ARGS)
	$(BIN)/python benchmarks/rounding.py
	$(BIN)/python benchmarks/data.py
	$(BIN)/python benchmarks/lora.py $(ARGS)
	$(BIN)/python benchmarks/quantization.py --modelopt-python $(MODELOPT)/bin/python $(ARGS)
	$(BIN)/python benchmarks/folders.py --peer-python $(COMPRESSOR)/bin/python $(ARGS)
	$(BIN)/python benchmarks/folders.py $(ARGS)

bench-server: test-server  # after make demo
	PATH="$$PATH:$(CURDIR)/out/llama.cpp/bin" $(BIN)/python benchmarks/server.py

# Where PYTHONDONTWRITEBYTECODE is set, each of hundreds of processes would compile llmconv anew.
bytecode: setup
	$(BIN)/python -m compileall -q src

# After you add or upgrade a package in the venv.
constraints:
	$(BIN)/python .ci/constraints.py > $(VENV)/constraints.txt
	mv $(VENV)/constraints.txt constraints.txt

setup: $(VENV)/.installed
setup-pinned: $(PINNED)/.installed

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV_FLAGS) $(VENV)
	$(BIN)/python -m pip install --quiet $(PIP_FLAGS) $(CONSTRAINTS) --editable '.[dev,mpi]'
	touch $@

$(PINNED)/.installed: pyproject.toml constraints-trtllm.txt
	$(PYTHON) -m venv $(PINNED)
	$(PINNED)/bin/python -m pip install --quiet $(PIP_FLAGS) -c constraints-trtllm.txt \
		--editable '.[dev,mpi]'
	touch $@

# NVIDIA's quantizer, which the benchmark compares with, needs an older transformers.
$(MODELOPT)/.installed:
	$(PYTHON) -m venv $(MODELOPT)
	$(MODELOPT)/bin/python -m pip install --quiet \
		torch==2.13.0 transformers==4.57.3 accelerate nvidia-modelopt==0.37.0
	touch $@

$(COMPRESSOR)/.installed:
	$(PYTHON) -m venv $(COMPRESSOR)
	$(COMPRESSOR)/bin/python -m pip install --quiet torch==2.13.0 llmcompressor==0.14.0.1
	touch $@
