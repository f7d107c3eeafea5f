PYTHON ?= $(shell command -v python3.11 || command -v python3)
BIN := .venv/bin
INSTALLED := .venv/installed
PEERS := .venv-peers
export DENO_NO_UPDATE_CHECK := 1

.PHONY: install demo test test-slow test-gpu lint bench reference lock

install: $(INSTALLED)

# dg_keras alone, without the extras or the tools for tests.
$(BIN)/dg-keras: requirements.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint requirements.txt --editable .
	touch $@

$(INSTALLED): $(BIN)/dg-keras
	$(BIN)/python -m pip install --quiet --requirement requirements.txt
	touch $@

demo: $(BIN)/dg-keras
	$(BIN)/dg-keras train --algo mldg --dataset shapes --unseen sketch

test: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile

# Long tests, and those that need real data (DG_KERAS_DATA) or pretrained weights.
test-slow: install
	$(BIN)/pytest -m slow

# Compares a GPU with the CPU. It needs CUDA's libraries: .venv/bin/pip install -e '.[gpu]'
test-gpu: install
	$(BIN)/pytest -m gpu tests/gpu

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/deno lint
	$(BIN)/deno fmt --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

$(PEERS)/installed: benchmarks/peers/requirements.txt
	$(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/python -m pip install --quiet --requirement $<
	touch $@

# Beside PyTorch and ONNX Runtime, on the data in DG_KERAS_DATA. WORK="ada dp" chooses rows.
bench: install $(PEERS)/installed
	$(BIN)/python -m benchmarks.speed $(PEERS)/bin/python $(WORK)

reference: install
	$(BIN)/python docs/make_reference.py

# Needs uv. Run it after changing the dependencies in pyproject.toml.
lock:
	uv pip compile pyproject.toml --extra dev --universal --python-version 3.11 \
		--no-annotate --custom-compile-command "make lock" --output-file requirements.txt
