PYTHON ?= python3
VENV ?= .venv
COMPOSE ?= docker compose
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable
# The latest release, whose contracts `make lint` holds the protos to.
RELEASED := 79ddd602583fc6f87d745599b057872163952ed7

.PHONY: compose test-monitoring test-reference test-deploy test-kubelet test-workloads
.PHONY: quickstart test test-lengthy test-slow test-chaos test-chaos-long test-chat test-remote test-tpu lint protos docs bench constraints

quickstart: $(VENV)/installed
	$(BIN)/tunixctl train examples/calculator/run.yaml
	@$(BIN)/tunixctl export examples/calculator/runs/calculator examples/calculator/runs/model

test: $(VENV)/installed-test
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

test-lengthy: $(VENV)/installed-test
	$(BIN)/pytest -m 'lengthy and not slow' --numprocesses 2 --dist loadfile

test-slow: $(VENV)/installed-test
	$(BIN)/pytest -m slow --timeout 3600

# Kills, freezes and scales every service, cuts their connections, and audits the result.
test-chaos: $(VENV)/installed-test
	$(BIN)/pytest -m slow tests/chaos tests/end_to_end/test_hosts.py

# The same with 100 faults. CHAOS_SEED chooses them.
test-chaos-long: $(VENV)/installed-test
	$(BIN)/pytest -m slow -s tests/chaos/hundred_faults.py

# Opens the dashboard in Chromium, has Prometheus scrape a run, and logs to wandb offline.
test-monitoring: $(VENV)/installed-test,test-monitoring
	chromium --version
	prometheus --version
	$(BIN)/pytest -m slow tests/console/test_dashboard.py tests/broker/test_exports.py \
		tests/end_to_end/test_monitoring.py

# Chats with real checkpoints, and scores a served model as a baseline.
test-chat: $(VENV)/installed-test
	$(BIN)/pytest -m slow tests/end_to_end/test_chat.py tests/end_to_end/test_baseline.py

# Trains against both example servers. It builds the Rust one, and plays it with grpcurl.
test-remote: $(VENV)/installed-test
	cargo --version
	grpcurl --version
	$(BIN)/pytest -m slow tests/end_to_end/test_rust_server.py tests/end_to_end/test_python_server.py

# Compiles for TPUs without one, on x86 Linux. libtpu gets an environment of its own, and no network.
test-tpu:
	tests/support/offline.sh true
	$(MAKE) VENV=$(VENV)-tpu $(VENV)-tpu/installed-test,tpu
	tests/support/offline.sh $(VENV)-tpu/bin/pytest -m '' --timeout 3600 \
		tests/trainer/test_kernel.py tests/tpu

# Compiles for GPUs without one, on Linux. CUDA gets an environment of its own, of 6 GB.
.PHONY: test-cuda
test-cuda:
	$(MAKE) VENV=$(VENV)-cuda $(VENV)-cuda/installed-test,cuda
	$(VENV)-cuda/bin/python -c 'import jax_cuda12_plugin'
	$(VENV)-cuda/bin/pytest -m '' -s tests/cuda

# The engines' tests run on Linux, with no network but loopback.
ENGINE_TESTS = tests/support/offline.sh $(BIN)/pytest -m '' --timeout 3600 \
	tests/sampler/test_conformance.py tests/end_to_end/test_engines.py tests/console/test_devices.py

.PHONY: test-vllm test-sglang
# vLLM pins its own JAX, so it gets an environment of its own, of 10 GB. Where libtpu cannot be
# installed, uv leaves it out: the tests run on a CPU, and do not need it.
VLLM_BASE_PYTHON ?= python3.12
VLLM_PYTHON = $(abspath $(VENV)-vllm)/bin/python
VLLM_PACKAGES = --quiet --editable '.[vllm]' 'vllm-tpu==0.32.0'
$(VENV)-vllm/installed: pyproject.toml
	$(VLLM_BASE_PYTHON) -m venv $(VENV)-vllm
	$(VLLM_PYTHON) -m pip install $(VLLM_PACKAGES) || { $(VLLM_PYTHON) -m pip install --quiet uv && \
		$(VLLM_PYTHON) -m uv pip install --python $(VLLM_PYTHON) $(VLLM_PACKAGES) \
		--override tests/support/vllm_plugin/overrides.txt; }
	@touch $@

# If SmolLM2 cannot be downloaded, its one test is skipped.
test-vllm: $(VENV)/installed-test $(VENV)-vllm/installed
	-$(BIN)/python -c 'from tunix_common.models.hub import model_folder; \
		model_folder("HuggingFaceTB/SmolLM2-135M-Instruct", weights=True)'
	PYTHON_WITH_VLLM=$(VLLM_PYTHON) $(ENGINE_TESTS) -k vllm

test-sglang: $(VENV)/installed-test
	test -x "$${PYTHON_WITH_SGLANG:?Name a Python that has SGLang-Jax and this package}"
	$(ENGINE_TESTS) -k sglang

# Compares with transformers, in a Python that has torch, transformers and peft.
test-reference: $(VENV)/installed-test
	"$${REFERENCE_PYTHON:?Name a Python that has torch}" -c 'import peft, torch, transformers'
	$(BIN)/pytest -m '' tests/reference

# Needs Docker, docker-compose, debootstrap as root, and etcd, kubectl and Kubernetes' servers.
test-deploy: $(VENV)/installed-test
	REQUIRE_TOOLS=1 $(BIN)/pytest -m '' --timeout 3600 tests/deploy --ignore tests/deploy/test_kubelet.py
	$(BIN)/python -m benchmarks scaling

# Needs the same, and kubelet, containerd, coredns, and Debian's CNI plugins.
test-kubelet: $(VENV)/installed-test
	REQUIRE_TOOLS=1 $(BIN)/pytest -m '' -s --timeout 3600 tests/deploy/test_kubelet.py

# Needs Docker, Chromium, debootstrap as root, and etcd, kubectl and Kubernetes' servers. BrowserGym
# pins an old Playwright, so the extras get an environment of their own.
WORKLOADS := test,gym,math,mcp,browser,swebench
test-workloads:
	$(MAKE) VENV=$(VENV)-workloads $(VENV)-workloads/installed-$(WORKLOADS)
	REQUIRE_TOOLS=1 $(VENV)-workloads/bin/pytest -m '' --timeout 3600 tests/workloads \
		--ignore tests/workloads/test_agent_libraries.py --ignore tests/workloads/others
	$(VENV)-workloads/bin/python -m benchmarks sandbox

# Needs Docker, and debootstrap as root. The libraries get an environment of their own, and no network.
.PHONY: test-agents
test-agents: $(VENV)/installed-test
	$(PYTHON) -m venv $(VENV)-agents
	$(VENV)-agents/bin/pip install --quiet anthropic openai-agents 'pydantic-ai-slim[openai]'
	docker build --quiet --network host --tag tunix-platform-test/mini-swe-agent:1 --build-arg \
		BASE=$$($(BIN)/python -c 'from tests.support.images import *; print(make_base())' | tail -1) \
		examples/mini-swe-agent
	REQUIRE_TOOLS=1 PYTHON_WITH_AGENTS=$(abspath $(VENV)-agents)/bin/python tests/support/offline.sh \
		$(BIN)/pytest -m '' tests/workloads/test_agent_libraries.py tests/end_to_end/test_programs.py

# Needs Linux, Docker, and debootstrap as root. OpenEnv and verifiers pin packages that conflict with
# ours and with each other's, so each gets an environment of its own. Whatever the tests would download
# is fetched first, since they have no network but loopback.
.PHONY: test-other-environments
PYTHON_WITH_OPENENV ?= $(abspath $(VENV)-openenv)/bin/python
PYTHON_WITH_VERIFIERS ?= $(abspath $(VENV)-verifiers)/bin/python
$(abspath $(VENV)-openenv)/bin/python: PACKAGES := openenv==0.10.0
$(abspath $(VENV)-verifiers)/bin/python: PACKAGES := verifiers==0.4.0 uv
$(abspath $(VENV)-openenv)/bin/python $(abspath $(VENV)-verifiers)/bin/python:
	$(PYTHON) -m venv $(@D)/..
	$@ -m pip install --quiet $(PACKAGES) || { rm -rf $(dir $(@D)); exit 1; }

test-other-environments: $(VENV)/installed-test,reasoning-gym $(PYTHON_WITH_OPENENV) $(PYTHON_WITH_VERIFIERS)
	$(BIN)/python -m tests.support.other_environments $(PYTHON_WITH_VERIFIERS)
	REQUIRE_TOOLS=1 PYTHON_WITH_OPENENV=$(PYTHON_WITH_OPENENV) \
		PYTHON_WITH_VERIFIERS=$(PYTHON_WITH_VERIFIERS) \
		tests/support/offline.sh $(BIN)/pytest -m '' --timeout 3600 tests/workloads/others

compose:
	PYTHON=$(PYTHON) docker/build.sh examples/calculator
	@# The containers' user must be able to read the token, so it is its folder that keeps others out.
	@mkdir -p -m 700 docker/secrets
	@test -s docker/secrets/token || { $(PYTHON) -c 'import secrets; print(secrets.token_hex())' \
		> docker/secrets/token && chmod 644 docker/secrets/token; }
	$(COMPOSE) -f docker/compose.yaml up

docs: $(VENV)/installed-lint
	$(BIN)/python docs/generate.py

lint: $(VENV)/installed-lint breaking
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/buf lint protos
	$(BIN)/python protos/generate.py --check
	$(BIN)/python docs/generate.py --check

.PHONY: breaking
breaking: $(VENV)/installed-lint
	@git cat-file -e '$(RELEASED)^{commit}' 2>/dev/null || { echo "The protos are compared with \
	those of the released commit $(RELEASED), which this checkout lacks. Use a full clone, or \
	run: git fetch --unshallow" >&2; exit 1; }
	git archive $(RELEASED):protos | $(BIN)/buf breaking protos --against '-#format=tar'

protos: $(VENV)/installed-lint
	$(BIN)/python protos/generate.py

# Tunix, which four benchmarks compare with, gets an environment of its own, of 1.4 GB.
TUNIX_BASE_PYTHON ?= python3.12
$(VENV)-tunix/installed-0.1.8:
	$(TUNIX_BASE_PYTHON) -m venv $(VENV)-tunix
	$(VENV)-tunix/bin/python -m pip install --quiet 'google-tunix[experimental]==0.1.8'
	@touch $@

# BENCH names the benchmarks to run. By default, all. An empty PYTHON_WITH_TUNIX leaves Tunix out.
PYTHON_WITH_TUNIX ?= $(abspath $(VENV)-tunix)/bin/python
AGAINST_TUNIX = $(if $(BENCH),$(filter versus_% real_model,$(BENCH)),all)
bench: $(VENV)/installed-bench \
		$(and $(AGAINST_TUNIX),$(filter file,$(origin PYTHON_WITH_TUNIX)),$(VENV)-tunix/installed-0.1.8)
	PYTHON_WITH_TUNIX=$(PYTHON_WITH_TUNIX) $(BIN)/python -m benchmarks $(BENCH)

# Pins the newest set that resolves on every platform. Needs uv.
constraints:
	uv pip compile pyproject.toml docker/requirements/*.txt --extra bench --extra lint \
		--extra tpu --extra cuda --extra pathways --universal --python-version 3.11 \
		--no-header --no-annotate --quiet --output-file constraints.txt

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and \
		"Python 3.11 or later is needed. Name one, as in: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV) || { rm -rf $(VENV); exit 1; }

$(VENV)/installed: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing into $(VENV), which takes a minute or two"
	@$(INSTALL) .
	@touch $@

$(VENV)/installed-%: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing into $(VENV), which takes a minute or two"
	@$(INSTALL) '.[$*]'
	@touch $@
