PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: demo test lint test-install test-engines bench clean

demo: $(INSTALLED)
	$(BIN)/kvrouter demo $(ARGS)

test: $(INSTALLED) .tools/redis-server
	$(BIN)/pytest -q -n 2 $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# Installs the wheel, and the last commit by its git URL, outside the checkout; then runs the demo from each.
test-install: $(INSTALLED)
	bash tests/check-install.sh

# Real vLLM engines on the CPU: about 2.5 GB to download, and several minutes to run.
test-engines: $(INSTALLED) .engines/.installed
	bash tests/engines/run.sh $(ARGS)

bench: $(INSTALLED) .tools/redis-server
	$(BIN)/python -m benchmarks.replicas
	$(BIN)/python -m benchmarks.redis_store $(ARGS)
	$(BIN)/python -m benchmarks.busy_router
	$(BIN)/python -m benchmarks.soak
	$(BIN)/python -m benchmarks.decisions
	$(BIN)/python -m benchmarks.goodput

$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("kvrouter needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

.tools/redis-server:
	bash tests/get-redis.sh

.engines/.installed: tests/engines/install.sh
	PYTHON=$(PYTHON) bash tests/engines/install.sh
	touch $@

clean:
	rm -rf .venv .tools .engines dist
