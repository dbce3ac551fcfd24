# Each target sets up what it needs. Set PYTHON to choose an interpreter (3.11 or later).
PYTHON ?= python3
DEV := .venv
MODELS := .venv-models
PEERS := .peers
export ENGINES ?= .engines
PARSER_TESTS := tests/engines/test_parsers.py
PARALLEL := -n 4 --dist worksteal
MUCH_HTTP := $(addprefix tests/,adapters/test_openai_engine.py adapters/test_engine_servers.py adapters/test_resources_server.py scenarios/test_trainer.py)

# Many distributions' bubblewrap has no overlays, so the tests take conda-forge's where they can.
BWRAP := $(if $(shell command -v micromamba),$(if $(filter Linux,$(shell uname)),$(PEERS)/bubblewrap/bin/bwrap))
export GYM_BWRAP ?= $(abspath $(BWRAP))
WEED := $(PEERS)/seaweedfs/bin/weed
export GYM_WEED ?= $(abspath $(WEED))

# Without cached bytecode each child process compiles its imports again, which slows the tests and skews start times.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-slow test-thorough test-fast test-buckets test-oldest check-resolution test-engines test-vllm test-sglang check test-all smoke coverage soak bench clean

run: $(MODELS)/.ready
	$(MODELS)/bin/gym eval run --environment guess_number --num-repeats 4 --output results/guess_number.jsonl

test: $(DEV)/.ready $(BWRAP)
	$(DEV)/bin/pytest -q $(PARALLEL) -m "not thorough and not slow"

test-slow: $(DEV)/.ready $(BWRAP)
	$(DEV)/bin/pytest -q $(PARALLEL) -m "slow and not thorough"

# Each child is a new interpreter here, as it is for a user, and not a fork (tests/support/forks.py).
test-thorough: $(DEV)/.ready $(BWRAP)
	GYM_TEST_FORK=0 $(DEV)/bin/pytest -q $(PARALLEL) -m thorough

test-fast: $(DEV)/.ready
	GYM_FAST=1 $(DEV)/bin/pytest -q $(PARALLEL) $(MUCH_HTTP)

# Offline, so that no library can look for a cloud's metadata address.
test-buckets: $(DEV)/.ready $(WEED)
	scripts/offline $(DEV)/bin/pytest -q tests/buckets

test-oldest: $(DEV)/.ready $(BWRAP)
	$(DEV)/bin/uv venv -q --allow-existing --seed -p $(DEV)/bin/python .venv-oldest
	$(DEV)/bin/uv pip compile -q --resolution lowest-direct --extra fast --extra testing pyproject.toml -o .venv-oldest/lowest.txt
	$(DEV)/bin/uv pip install -q -p .venv-oldest -r .venv-oldest/lowest.txt -r requirements/tools.txt -e .
	.venv-oldest/bin/pytest -q $(PARALLEL)

check-resolution: $(DEV)/.ready
	scripts/check-resolution

check: $(DEV)/.ready
	$(DEV)/bin/ruff check .
	$(DEV)/bin/ruff format --check .
	$(DEV)/bin/mypy
	$(DEV)/bin/lint-imports

# Real models and real peers. `smoke` is one test for each.
test-all: test test-slow test-thorough test-buckets $(MODELS)/.peers-ready $(PEERS)/.trainers-ready $(PEERS)/.environments-ready $(PEERS)/verifiers/.ready
	scripts/offline $(MODELS)/bin/pytest -q tests/peers

smoke: $(MODELS)/.peers-ready $(PEERS)/.trainers-ready $(PEERS)/.environments-ready $(PEERS)/verifiers/.ready $(BWRAP)
	scripts/offline $(MODELS)/bin/pytest -q tests/peers -m smoke

# Real vLLM and SGLang on a CPU, one after the other. Set ENGINES to keep their 3 GB in another folder.
test-engines: test-vllm test-sglang
	$(if $(wildcard $(PARSER_TESTS)),scripts/offline $(MODELS)/bin/pytest -q $(PARSER_TESTS))

# SGLang gets less memory than the window that it lists, as it often does in use.
test-sglang: ENGINE_FLAGS := --max-total-tokens 1024
test-vllm test-sglang: test-%: $(MODELS)/.tests-ready $(ENGINES)/%-env/.ready
	LOG=$(ENGINES)/$*.log scripts/engines/serve $* $(ENGINES)/$*-env $(ENGINE_FLAGS) -- \
		env GYM_FAST=1 $(MODELS)/bin/pytest -q tests/engines --ignore=$(PARSER_TESTS)

coverage: $(DEV)/.ready $(BWRAP)
	$(DEV)/bin/coverage erase
	$(DEV)/bin/coverage run -m pytest -q $(PARALLEL) -m "not thorough"
	$(DEV)/bin/coverage combine -q
	$(DEV)/bin/coverage report
	$(DEV)/bin/coverage report --include "*/gym_core/*" --format total --fail-under 98

soak: $(DEV)/.ready
	$(DEV)/bin/python bench/soak.py

# Each prints its ratios, and fails if it misses a target. The others still run.
bench:
	$(MAKE) -k -j1 $(addprefix bench-,served in-process training-path waiting workers capture catalog sandbox buckets forks fences carry_over size rows report)

bench-served: $(MODELS)/.peers-ready
	PYTHONPATH=tests scripts/offline $(DEV)/bin/python bench/served.py

bench-in-process: $(PEERS)/durable/.ready
	scripts/offline $(DEV)/bin/python bench/in_process.py --peer $(PEERS)/durable/bin/python

bench-training-path bench-waiting bench-workers: bench-%: $(MODELS)/.peers-ready
	$(PYTHON) -m venv $(PEERS)/tokens
	$(PEERS)/tokens/bin/pip install -q -c requirements/dev.txt -c requirements/models.txt -e ".[fast,tokens]" aiohttp
	$(PEERS)/tokens/bin/hf download HuggingFaceTB/SmolLM2-135M-Instruct --include "*.json" --quiet
	PYTHONPATH=tests scripts/offline $(PEERS)/tokens/bin/python bench/$(subst -,_,$*).py

bench-capture: $(MODELS)/.peers-ready
	scripts/offline $(DEV)/bin/python bench/capture.py --peer $(PEERS)/nemo-gym/bin/python

bench-catalog: $(MODELS)/.peers-ready
	scripts/offline $(DEV)/bin/python bench/catalog.py --peer $(PEERS)/nemo-gym/bin/python --wheel $(PEERS)/nemo-gym-wheel

bench-sandbox: $(DEV)/.ready $(BWRAP)
	test -x $(PEERS)/restic/bin/restic || micromamba create -y -q -p $(PEERS)/restic -c conda-forge restic
	$(DEV)/bin/python bench/sandbox.py --restic $(PEERS)/restic/bin/restic

bench-report: $(MODELS)/.tests-ready
	scripts/offline $(MODELS)/bin/python bench/report.py

bench-buckets: $(DEV)/.ready $(WEED)
	PYTHONPATH=tests scripts/offline $(DEV)/bin/python bench/buckets.py

bench-forks bench-fences bench-carry_over bench-size bench-rows: $(DEV)/.ready $(BWRAP)
	$(DEV)/bin/python bench/$(@:bench-%=%).py

clean:
	rm -rf $(DEV) $(MODELS) $(PEERS) .engines .venv-oldest results

$(DEV)/.ready: pyproject.toml requirements/dev.txt
	$(PYTHON) -m venv $(DEV)
	$(DEV)/bin/pip install -q --no-compile -r requirements/dev.txt -e .
	touch $@

$(MODELS)/.ready: pyproject.toml requirements/dev.txt requirements/models.txt
	$(PYTHON) -m venv $(MODELS)
	$(MODELS)/bin/pip install -q --no-compile -c requirements/dev.txt -c requirements/models.txt -e ".[local]"
	touch $@

$(MODELS)/.tests-ready: $(MODELS)/.ready
	$(MODELS)/bin/pip install -q --no-compile -c requirements/dev.txt -r requirements/models.txt pytest pytest-timeout hypothesis uv httptools
	touch $@

$(ENGINES)/vllm-env/.ready $(ENGINES)/sglang-env/.ready: $(ENGINES)/%-env/.ready: scripts/engines/install
	PYTHON=$(PYTHON) scripts/engines/install $* $(@D)
	touch $@

$(MODELS)/.peers-ready: $(DEV)/.ready $(MODELS)/.tests-ready scripts/install-peers scripts/to_gguf.py
	scripts/install-peers $(PEERS) $(DEV) $(MODELS)
	touch $@

$(PEERS)/.trainers-ready: $(MODELS)/.tests-ready scripts/install-trainers requirements/verl.txt requirements/skyrl.txt
	scripts/install-trainers $(PEERS) $(MODELS)
	touch $@

$(PEERS)/.environments-ready: $(DEV)/.ready scripts/install-environments
	scripts/install-environments $(PEERS) $(DEV)
	touch $@

$(PEERS)/verifiers/.ready: $(DEV)/.ready scripts/install-verifiers
	scripts/install-verifiers $(PEERS) $(DEV)
	touch $@

$(PEERS)/bubblewrap/bin/bwrap:
	micromamba create -y -q -p $(abspath $(PEERS))/bubblewrap -c conda-forge 'bubblewrap>=0.11'

$(WEED):
	micromamba create -y -q -p $(abspath $(PEERS))/seaweedfs -c conda-forge 'seaweedfs>=4.18'

$(PEERS)/durable/.ready: $(DEV)/.ready requirements/durable.txt
	$(DEV)/bin/uv venv -q --allow-existing -p $(DEV)/bin/python $(PEERS)/durable
	$(DEV)/bin/uv pip install -q -p $(PEERS)/durable -r requirements/durable.txt
	touch $@
