MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
# More flags for the server, such as ARGS="--port 8000".
ARGS ?=
# For PyTorch's small CPU build: TORCH_INDEX=https://download.pytorch.org/whl/cpu
TORCH_INDEX ?=
PYTHON ?= python3
BIN := .venv/bin

# Each part of the install leaves a stamp. The libraries and tools are installed apart from the package,
# so that adding the tools does not build the C++ core again, and the core can build during the downloads.
VENV := .venv/created
CORE := .venv/installed-core
LIBRARIES := .venv/installed-libraries
TOOLS := .venv/installed-tools

# $(call requirements,KEYS) prints a list from pyproject.toml's [project] table, one requirement a line.
requirements = $(BIN)/python -c 'import tomllib; \
	print(*tomllib.load(open("pyproject.toml", "rb"))["project"]$(1), sep="\n")'

.PHONY: serve test lint emulate compile-cuda install

serve: $(LIBRARIES) $(CORE)
	$(BIN)/radixserve serve "$(MODEL)" $(ARGS)

test: install
	$(BIN)/pytest -q --numprocesses 3 --dist loadgroup --no-loadscope-reorder

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict -p radixserve
	$(BIN)/lint-imports --no-cache

# Tests the AVX-512 kernels on emulated intrinsics, and records the pass so that `make test` can skip them.
emulate: install
	$(BIN)/python -m tests.ops.cpu.test_emulated_avx512

# Compiles the Triton kernels for real GPUs, and records the pass likewise.
compile-cuda: install
	$(BIN)/python -m tests.ops.cuda.test_compile

install: $(TOOLS) $(CORE)

$(VENV):
	@command -v $(CXX) >/dev/null || { echo "The kernels need a C++20 compiler: install g++."; exit 1; }
	$(PYTHON) -m venv .venv
	touch $@

$(CORE): pyproject.toml setup.py $(wildcard ops/cpu/csrc/*) | $(VENV)
	$(BIN)/pip install --quiet --no-deps --editable .
	touch $@

$(LIBRARIES): pyproject.toml | $(VENV)
	$(BIN)/pip install --quiet torch==2.13.0 $(if $(TORCH_INDEX),--index-url $(TORCH_INDEX))
	$(call requirements,["dependencies"]) >$@.txt
	$(BIN)/pip install --quiet --requirement $@.txt
	touch $@

$(TOOLS): $(LIBRARIES)
	$(call requirements,["optional-dependencies"]["dev"]) >$@.txt
	$(BIN)/pip install --quiet --requirement $<.txt --requirement $@.txt
	touch $@
