PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Each worker holds a copy of JAX and compiles on every core, so more of them gain little.
PYTEST := $(BIN)/python -m pytest -q -n auto --maxprocesses=4

.PHONY: install demo test test-slow test-all lint docs keywords notebook

install: $(VENV)/.installed

$(VENV)/.installed: setup.py
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[test,lint,docs]"
	touch $@

demo: install
	$(BIN)/robust-clip sweep --dataset=digits --noise_rate=0.4 --method=supervised,adaptive \
		--clip=none,global,cl --epochs=200 --eval_every=5 --workdir=runs/demo

# XLA's older code generator compiles tiny programs faster. Newer releases of jaxlib lack it and
# abort on its flag, so they are asked first. The slow tests keep the default generator.
OLDER := XLA_FLAGS=--xla_cpu_use_fusion_emitters=false
QUICK = $(shell exec 2>/dev/null; $(OLDER) $(BIN)/python -c "import jax; jax.devices()" && echo $(OLDER))

test: install
	$(QUICK) $(PYTEST) -m "not slow" --dist=loadfile

# On Linux, a plain torch==VERSION is the build for GPUs, with several gigabytes of CUDA.
TORCH ?= torch==2.13.0$(if $(filter Linux,$(shell uname)),+cpu)

$(VENV)/.encoders: $(VENV)/.installed
	$(BIN)/python -m pip install --quiet "$(TORCH)" || { echo "Set PIP_EXTRA_INDEX_URL to \
	PyTorch's index of CPU builds, or take the build for GPUs with TORCH=torch."; false; }
	$(BIN)/python -m pip install --quiet --editable ".[encoders]"
	touch $@

test-slow: $(VENV)/.encoders
	$(PYTEST) -m slow --dist=worksteal

test-all: test test-slow

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: install
	PATH=$(abspath $(BIN)):$$PATH python docs/build.py

# Tells editors of the settings, after one is added or changed.
keywords: install
	$(BIN)/python tests/tools/write_keywords.py

# Running it also draws the page's figures again.
notebook: install
	$(BIN)/python -m pip install --quiet ipykernel nbconvert
	PATH=$(abspath $(BIN)):$$PATH jupytext --to=ipynb --set-kernel=python3 --execute docs/tutorials/own_loop.md
