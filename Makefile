PYTHON ?= python3
BIN = .venv/bin
# Pinned because it is the release that is tested, and installed first so that pip keeps it.
TORCH = torch==2.13.0
# With one folder, `make run` goes on after Ctrl-C.
RUN = .evograft/example

.PHONY: run test

run: .venv/local
	$(BIN)/evograft evolve examples/messages.csv --start examples/prompt.md --max-calls 300 --run-dir $(RUN)
	$(BIN)/evograft report $(RUN)

test: .venv/dev
	$(BIN)/pytest --numprocesses auto --maxprocesses 4

.venv/dev: pyproject.toml | .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

.venv/local: pyproject.toml | .venv
	$(BIN)/pip install --quiet $(TORCH)
	$(BIN)/pip install --quiet --editable ".[local]"
	touch $@

.venv:
	$(PYTHON) -m venv $@
