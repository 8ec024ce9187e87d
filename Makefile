PYTHON ?= python3
VENV ?= .venv
# Extra requirements for pip, such as PINS="torch==2.13.0 triton==3.6.0".
PINS ?=

BIN := $(VENV)/bin

.PHONY: run test

run: $(VENV)/.installed-transformers
	$(BIN)/plait demo

# Few workers, since they share one GPU's memory.
test: $(VENV)/.installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# The stem is the extra to install.
$(VENV)/.installed-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install $(foreach pin,$(PINS),'$(pin)') --editable '.[$*]'
	touch $@
