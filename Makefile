PYTHON ?= python3
VENV ?= .venv
# Extra requirements for pip, such as PINS="torch==2.13.0 triton==3.6.0".
PINS ?=

BIN := $(VENV)/bin
# The other libraries that some tests run or read, apart from plait's own environment.
PEERS := $(or $(PLAIT_TEST_PEERS),.peers)

.PHONY: run test

run: $(VENV)/.installed-transformers
	$(BIN)/plait demo

# Few workers, since they share one GPU's memory.
test: $(VENV)/.installed-dev $(PEERS)/.installed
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

# Without their dependencies, most of which are for GPUs. SGLang gets those that it needs to import.
# Only its Python files are used, so one of its wheels does for every machine.
$(PEERS)/.installed: tests/hosts/sglang/requirements.txt | $(BIN)/pip
	rm -rf $(PEERS)/sglang $(PEERS)/sources
	$(BIN)/pip install --no-compile --target $(PEERS)/sglang --requirement $<
	$(BIN)/pip install --no-compile --target $(PEERS)/sglang --no-deps sglang==0.5.23 \
		--python-version 3.11 --platform manylinux_2_34_x86_64
	$(BIN)/pip install --no-compile --target $(PEERS)/sources --no-deps fla-core==0.6.0 flash-attn-4==4.0.0b36
	touch $@
