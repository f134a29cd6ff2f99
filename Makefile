PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint docs bench soak

demo: $(VENV)/.has-examples
	$(BIN)/python examples/photo_pipeline.py $(PHOTOS) --out out

test: $(VENV)/.has-test
	$(BIN)/python -m pytest -n 2 $(ARGS)

lint: $(VENV)/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict aiocl
	$(BIN)/lint-imports

docs: $(VENV)/.has-dev
	$(BIN)/mkdocs build --strict

bench: $(VENV)/.has-test
	$(BIN)/python -m benchmarks $(ARGS)

soak: $(VENV)/.has-test
	$(BIN)/python -m tests.soak $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# The "cpu" extra is empty where pip has no PoCL; the system's driver is used there.
$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[cpu,$*]"
	touch $@
