MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
# More flags for the server, such as ARGS="--port 8000".
ARGS ?=
# For PyTorch's small CPU build: TORCH_INDEX=https://download.pytorch.org/whl/cpu
TORCH_INDEX ?=
PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: serve test lint install

serve: $(INSTALLED)
	$(BIN)/radixserve serve "$(MODEL)" $(ARGS)

test: $(INSTALLED)
	$(BIN)/pytest -q --numprocesses 3 --dist loadfile --no-loadscope-reorder

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict -p radixserve
	$(BIN)/lint-imports --no-cache

install: $(INSTALLED)

$(INSTALLED): pyproject.toml setup.py $(wildcard ops/cpu/csrc/*)
	@command -v $(CXX) >/dev/null || { echo "The kernels need a C++20 compiler: install g++."; exit 1; }
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0 $(if $(TORCH_INDEX),--index-url $(TORCH_INDEX))
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
