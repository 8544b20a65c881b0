PYTHON ?= python3
BIN := .venv/bin

PHOTOS ?= data/train

.PHONY: install demo test test-slow lint test-oldest test-installs test-docker

install: .venv/.installed

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --editable ".[dev,bench]"
	@# pip would compile on one core. A few of the packages' files are for another version of Python, and fail.
	$(BIN)/python -m compileall -qq -j 0 .venv/lib 2>/dev/null || true
	touch $@

demo: install
	$(BIN)/finetune fit --config configs/demo.yaml

test: install
	$(BIN)/python -m compileall -q finetune
	$(BIN)/pytest --numprocesses 2 -m "not slow"

test-slow: install
	$(BIN)/pytest --numprocesses 2 -m slow

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/hadolint Dockerfile

test-oldest: install
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python .venv/oldest
	$(BIN)/uv pip install --quiet --python .venv/oldest --resolution lowest-direct --editable ".[test]"
	.venv/oldest/bin/pytest --numprocesses 2

test-installs: install
	.ci/installs

test-docker:
	.ci/docker "$(PHOTOS)" $(BUILD_OPTIONS)
