# Each target sets up what it needs. PYTHON makes the environments, and must be 3.11 or later.
PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest -n 2 --dist loadfile
TORCHREC := .venv-torchrec
PACKAGES := lib/python3*/site-packages
# Installed by itself and first, so that no other package's range chooses the build.
TORCH := torch==2.13.0

export PIP_DISABLE_PIP_VERSION_CHECK := 1

.PHONY: demo test test-slow test-all lint bench setup

demo: setup
	$(BIN)/nestc compile examples/clicks.nest -o build
	$(BIN)/nestc prove examples/clicks.nest
	$(BIN)/nestc train examples/clicks.nest --ranks 2 --device cpu

test: setup
	$(PYTEST) -m "not slow" $(ARGS)

test-slow: setup
	$(PYTEST) -m slow $(ARGS)

test-all: setup
	$(PYTEST) $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

bench: setup $(TORCHREC)/installed
	$(BIN)/python -m benchmarks.speed --torchrec-python $(TORCHREC)/bin/python $(ARGS)

setup: .venv/installed

.venv/installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or \
		sys.exit("nestc needs Python 3.11 or later: try `make PYTHON=python3.11`")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet $(TORCH)
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	@touch $@

# It borrows the development environment's torch. TorchRec's own requirements would bring the CUDA
# build of FBGEMM.
$(TORCHREC)/installed: .venv/installed
	$(BIN)/python -m venv --clear $(TORCHREC)
	for name in torch torchgen functorch 'torch-*.dist-info'; do \
		ln -s "$(CURDIR)"/.venv/$(PACKAGES)/$$name $(TORCHREC)/$(PACKAGES) || exit; done
	$(TORCHREC)/bin/python -m pip install --quiet --no-compile $(TORCH) --editable . pytest \
		pytest-timeout tensordict torchmetrics==1.0.3 tqdm pyre-extensions iopath
	$(TORCHREC)/bin/python -m pip install --quiet --no-compile --no-deps \
		fbgemm-gpu-cpu==1.8.0 torchrec==1.8.0
	@touch $@
