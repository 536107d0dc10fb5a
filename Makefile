PYTHON ?= python3
PYTHON_VERSION := $(shell cat .python-version)
BIN := .venv/bin
UV := $(or $(shell command -v uv),.uv/bin/uv)
INSTALL := $(UV) pip install --python $(BIN)/python --constraints requirements.lock
PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist loadfile
export UV_COMPILE_BYTECODE ?= 1
export UV_SYSTEM_CERTS ?= 1

.PHONY: demo install test test-slow lint format lock

# At a terminal the demo stays up, so that you can try the API.
demo: .venv/.service
	@if [ -t 0 ]; then $(BIN)/kneemetry demo; else $(BIN)/kneemetry demo --once; fi

# Installs the `kneemetry` command for this user, outside the checkout. For example: make install EXTRAS=gpu,train
install: | $(UV)
	$(UV) tool install --reinstall-package kneemetry --python $(PYTHON_VERSION) --constraints requirements.lock \
		'.$(if $(EXTRAS),[$(EXTRAS)])'

test: .venv/.development
	$(PYTEST) -m 'not slow' $(PYTEST_ARGS)

test-slow: .venv/.development
	$(PYTEST) -m slow $(PYTEST_ARGS)

lint: .venv/.development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/.development
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

# Keeps the pins that still fit; add LOCK_ARGS=--upgrade for the latest releases.
lock: | $(UV)
	$(UV) pip compile pyproject.toml --universal --python-version $(PYTHON_VERSION) --all-extras \
		--no-header --no-annotate --quiet --output-file requirements.lock $(LOCK_ARGS)

# Runs outside the checkout, because pyenv fails inside it if the version in .python-version is not installed.
.uv/bin/uv:
	(cd / && $(PYTHON) -m venv '$(CURDIR)/.uv') && .uv/bin/pip install --quiet --constraint requirements.lock uv \
		|| { echo 'Cannot install uv with $(PYTHON). Install uv, or Python with its venv module.' >&2; exit 1; }

# uv finds or downloads the interpreter. An environment of another Python version is replaced.
.venv/.python-$(PYTHON_VERSION): | $(UV)
	@$(BIN)/python --version 2>/dev/null | grep -qF ' $(PYTHON_VERSION).' \
		|| $(UV) venv --quiet --clear --seed --python $(PYTHON_VERSION) .venv \
		|| { echo 'Python $(PYTHON_VERSION) is required, and uv could not find or download it. Install it.' >&2; exit 1; }
	@touch $@

.venv/.service: pyproject.toml requirements.lock .venv/.python-$(PYTHON_VERSION) | $(UV)
	$(INSTALL) --editable .
	@touch $@

.venv/.development: pyproject.toml requirements.lock .venv/.python-$(PYTHON_VERSION) | $(UV)
	$(INSTALL) --editable '.[dev,train]'
	@touch $@ .venv/.service
