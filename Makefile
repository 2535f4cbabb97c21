PYTHON ?= python3
BIN := .venv/bin

.PHONY: install install-gpu demo test test-gpu benchmark-gpu test-install lint

install: .venv/.installed

demo: .venv/.installed
	$(BIN)/sircplus demo

test: .venv/.installed-dev
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile $(PYTEST_ARGS)

install-gpu: .venv/.installed-dev
	$(BIN)/pip install --editable '.[cuda]'

# These two need no network, so they install nothing.
test-gpu:
	$(BIN)/python -m pytest --gpu tests/cuda/test_on_a_gpu.py $(PYTEST_ARGS)

benchmark-gpu:
	$(BIN)/python -m benchmarks.gpu $(PHOTOS)

test-install: .venv/.installed-dev
	$(BIN)/pytest -m install --install --gigabytes

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("sircplus needs Python 3.11 or newer: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --editable '.[torch]'
	touch $@

.venv/.installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --editable '.[torch,ray,dev]'
	touch $@ .venv/.installed
