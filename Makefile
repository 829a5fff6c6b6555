# `make demo` and `make test` each make their own virtual environment.
PYTHON ?= python3
# The torch to install, for example TORCH=torch==2.13.0.
TORCH ?= torch

.PHONY: demo docs notebooks test lint wheel-check

demo: .venv-demo/installed
	.venv-demo/bin/structlearn demo

# One thread per test process: torch's idle threads spin, and would starve the other processes.
test: .venv/installed
	OMP_NUM_THREADS=1 .venv/bin/python -m pytest -q -n auto --maxprocesses 4 --dist worksteal

lint: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

# The manual as a searchable site, in build/site. A broken link is an error.
docs: .venv-docs/installed
	.venv-docs/bin/mkdocs build

notebooks: .venv/installed
	.venv/bin/python notebooks/run.py

# Installs a built wheel with no extras, outside the checkout, and runs it there.
wheel-check:
	PYTHON="$(PYTHON)" TORCH="$(TORCH)" bash .ci/wheel-check

.venv-demo/installed: pyproject.toml
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/pip install -q "$(TORCH)" -e .
	touch $@

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/pip install -q "$(TORCH)" -e ".[dev]"
	touch $@

# The reference is read from the source, so this needs no torch.
.venv-docs/installed: pyproject.toml
	$(PYTHON) -m venv .venv-docs
	.venv-docs/bin/pip install -q $$($(PYTHON) -c "import tomllib; \
	  print(*tomllib.load(open('$<', 'rb'))['project']['optional-dependencies']['docs'])")
	touch $@
