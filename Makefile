PYTHON ?= python3
BIN := .venv/bin
# vLLM searches PATH for ninja, and disables FlashInfer without it.
export PATH := $(CURDIR)/$(BIN):$(PATH)

UV := $(or $(shell command -v uv),$(CURDIR)/.venv-uv/bin/uv)
UV_INSTALLED := $(if $(shell command -v uv),,.venv-uv/installed)
INSTALL := "$(UV)" pip install --python $(BIN)/python
# As constraints, the pins select versions without adding packages, so vLLM is installed only on request.
INSTALL_PINNED := $(INSTALL) --constraints requirements.txt

IS_LINUX := $(filter Linux,$(shell uname -s))
HAS_GPU := $(shell nvidia-smi -L >/dev/null 2>&1 && echo yes)
# reasoning-gym depends on pycosat, which has no wheel. Without a C compiler, its tests and GEM's are skipped.
HAS_COMPILER := $(shell command -v cc)
RUN_ENVIRONMENT := .venv/installed $(if $(HAS_GPU),.venv/installed-vllm)
TEST_ENVIRONMENT := .venv/installed-dev $(if $(HAS_COMPILER),.venv-gem/installed) $(if $(IS_LINUX),.venv/installed-vllm)
WHEEL_PYTHON ?= 3.15

.PHONY: run install test lint test-main test-vllm test-wheel test-gpu gpu-report sync requirements

run: install
	$(BIN)/python grpo.py $(ARGS)

install: $(RUN_ENVIRONMENT)

test: lint test-main $(if $(IS_LINUX),test-vllm)

lint: $(TEST_ENVIRONMENT)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy .

test-main: $(TEST_ENVIRONMENT)
	$(BIN)/pytest -q -n 2 --dist loadfile --no-loadscope-reorder

test-vllm: $(TEST_ENVIRONMENT)
	PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -q tests/vllm_cpu

# Installs the wheel outside the checkout, with the latest release of each dependency instead of the pins.
test-wheel: | $(UV_INSTALLED)
	set -e; directory=$$(mktemp -d); trap 'rm -rf "$$directory"' EXIT; \
	"$(UV)" build --quiet --wheel --out-dir "$$directory"; \
	cp tests/wheel/test_installed_wheel.py "$$directory"; \
	cd "$$directory"; \
	"$(UV)" venv --quiet --python $(WHEEL_PYTHON) .venv; \
	$(INSTALL) plainrl-*.whl pytest; \
	PYTHONPATH= PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -q test_installed_wheel.py

test-gpu: .venv/installed-dev $(RUN_ENVIRONMENT)
	PLAINRL_TEST_GPU=1 $(BIN)/pytest -q tests/test_gpu.py tests/test_gpu_kernels.py

gpu-report: .venv/installed-dev $(RUN_ENVIRONMENT)
	$(BIN)/python -m benchmarks.measure.gpu_report $(ARGS)

sync: .venv/installed-dev
	$(BIN)/python tools/sync.py

# Keeps each pin that still satisfies pyproject.toml. Delete requirements.txt first to get the latest releases.
requirements: | $(UV_INSTALLED)
	"$(UV)" pip compile --quiet --universal --python-version $$(cat .python-version) --all-extras --group dev \
		--no-annotate --custom-compile-command "make requirements" \
		--output-file requirements.txt pyproject.toml

# Outside the checkout, since pyenv's python3 fails there if the version in .python-version is not installed.
.venv-uv/installed:
	cd / && $(PYTHON) -m venv --clear "$(CURDIR)/.venv-uv"
	.venv-uv/bin/python -m pip install --quiet uv
	touch $@

# An existing .venv is replaced only if its Python version differs. uv downloads an interpreter if none matches.
.venv/installed: pyproject.toml requirements.txt .python-version | $(UV_INSTALLED)
	$(BIN)/python --version 2>/dev/null | grep -qF "Python $$(cat .python-version)." || "$(UV)" venv --clear --seed .venv
	$(INSTALL_PINNED) --editable ".[plot]"
	touch $@

.venv/installed-vllm: .venv/installed
	$(INSTALL_PINNED) --editable ".[vllm]"
	touch $@

.venv/installed-dev: .venv/installed
	$(INSTALL_PINNED) --editable "$(if $(HAS_COMPILER),.[reasoning-gym],.)" --group dev
	touch $@

# GEM requires an older reasoning-gym than .venv has. It also declares Python <=3.12, which pip enforces and uv ignores.
.venv-gem/installed: .venv/installed
	rm -rf .venv-gem
	$(INSTALL) --no-deps --target .venv-gem gem-llm==0.1.0 reasoning-gym==0.1.23
	touch $@
