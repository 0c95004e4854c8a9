PYTHON ?= $(shell command -v python3.15 || echo python3)
BIN := .venv/bin
# Modules are compiled as they are first imported; most of torch's never are.
unexport PYTHONDONTWRITEBYTECODE
# With wheels only, a library that has no build for this machine fails at once instead of compiling.
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --only-binary :all: \
	--constraint constraints.txt
CHECK_VERSION := -c "import sys; sys.exit(sys.version_info < (3, 15))"

.PHONY: run test lint gpu-check check-venv

run: .venv/run-ready
	$(BIN)/python train_sonnet.py

# The models in the tests are too small for threads, so two processes share the work instead.
test: .venv/test-ready
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2 --dist worksteal

gpu-check: .venv/test-ready
	$(BIN)/python -c "import torch; assert torch.cuda.is_available(), 'torch sees no CUDA GPU'"
	$(BIN)/python -m benchmarks.gpu_check

lint: .venv/test-ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/python:
	@$(PYTHON) $(CHECK_VERSION) || { \
		echo "This project needs Python 3.15, and $(PYTHON) is older or missing. Install it from"; \
		echo "python.org or with 'uv python install 3.15'. If it is not on the PATH as python3.15,"; \
		echo "name it: make PYTHON=/path/to/python"; \
		exit 1; } >&2
	$(PYTHON) -m venv .venv

check-venv: | $(BIN)/python
	@$(BIN)/python $(CHECK_VERSION) || { \
		echo ".venv was made with a Python older than 3.15. Delete .venv and run make again."; \
		exit 1; } >&2

.venv/run-ready: pyproject.toml constraints.txt | check-venv
	$(INSTALL) --editable .
	touch $@

.venv/test-ready: pyproject.toml constraints.txt | check-venv
	$(INSTALL) --editable ".[test]"
	touch $@ .venv/run-ready
