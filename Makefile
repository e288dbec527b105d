PYTHON ?= python3
BIN := .venv/bin
RUNNABLE := .venv/.runnable
INSTALLED := .venv/.installed
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.NOTPARALLEL:
.PHONY: demo test lint test-install test-minimums test-engines test-kubernetes test-deploy bench clean

demo: $(RUNNABLE)
	$(BIN)/kvrouter demo $(ARGS)

# Many tests wait on timers, so it takes three processes to fill two cores.
test: $(INSTALLED) .tools/redis-server .tools/promtool .tools/chromium
	$(BIN)/pytest -q -n 3 --dist worksteal $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# Installs the wheel, and the last commit by its git URL, outside the checkout; then runs the demo from each.
test-install: $(INSTALLED)
	bash tests/check-install.sh

# The lowest version that pyproject.toml allows of each dependency, in an environment of its own.
test-minimums: $(INSTALLED) .tools/redis-server
	bash tests/check-minimums.sh

# Real vLLM and SGLang engines on the CPU: about 4 GB of disk, and some minutes for each connector.
test-engines: $(INSTALLED) .engines/.installed
	bash tests/engines/run.sh $(ARGS)

# Discovery and the chart against a real kube-apiserver and etcd, from conda-forge: about 600 MB of disk.
test-kubernetes: $(INSTALLED) .tools/redis-server .tools/kubernetes/.installed
	$(BIN)/pytest -q tests/kubernetes $(ARGS)

# The chart, Compose and the Dockerfile's steps, with their command lines as processes. The tools are conda-forge's.
test-deploy: $(INSTALLED) .tools/kubernetes/.installed .tools/deploy/.installed
	$(BIN)/pytest -q --timeout 600 tests/deploy $(ARGS)

# Hours in all. `make bench-ttft ARGS=--help` runs one; TRACE=path adds the rows of the conversation trace.
bench: $(addprefix bench-,ttft ttft_virtual goodput ablation tenant_shares tenant_sockets agents_lead agents_sockets request_cost index_cost index_scale decisions failover chaos busy_router overload soak replicas several_processes idle_workers redis_store engine_series followers cache_gain image_turns sizing)

bench-%: $(INSTALLED) .tools/redis-server .peers/.installed
	$(BIN)/python -m benchmarks.$* $(ARGS)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("kvrouter needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

# Only what the router needs. Python compiles the modules that it imports, sooner than pip would them all.
$(RUNNABLE): pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --no-compile --editable .
	touch $@

$(INSTALLED): pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable '.[dev]'
	touch $@ $(RUNNABLE)

.tools/redis-server:
	bash tests/get-redis.sh

.tools/chromium:
	bash tests/get-chromium.sh

.tools/promtool:
	bash tests/get-promtool.sh

.tools/deploy/.installed: tests/deploy/install.sh
	bash tests/deploy/install.sh
	touch $@

.tools/kubernetes/.installed: tests/kubernetes/install.sh
	bash tests/kubernetes/install.sh
	touch $@

.peers/.installed: benchmarks/install-peers.sh
	PYTHON=$(PYTHON) bash benchmarks/install-peers.sh
	touch $@

.engines/.installed: tests/engines/install.sh
	PYTHON=$(PYTHON) bash tests/engines/install.sh
	touch $@

clean:
	rm -rf .venv .tools .engines .peers dist
