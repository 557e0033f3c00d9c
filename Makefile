# Each target sets up what it needs. `make test VENV=/path` uses an environment elsewhere.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready

.PHONY: setup demo test scoreboard lint docs serve-docs reference check-wheel check-git lock

setup: $(READY)

$(READY): requirements.lock pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	test -x $(BIN)/uv || $(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode -r requirements.lock
	$(BIN)/uv pip install --quiet --python $(BIN)/python --no-deps -e .
	$(BIN)/python -m compileall -q src
	touch $@

demo: $(READY)
	$(BIN)/nextbest demo --out runs/demo --overwrite

# Tests start many processes, which would each compile the source if Python may not keep bytecode.
test: $(READY)
	$(BIN)/python -m compileall -q src
	$(BIN)/pytest -n auto --dist worksteal

# The quick tier. `make scoreboard BESIDE=main` sets it beside another commit.
scoreboard: $(READY)
	$(BIN)/python -m benchmarks $(if $(BESIDE),--beside $(BESIDE))

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# A broken link or anchor fails the build.
docs: $(READY)
	$(BIN)/zensical build --strict --clean

serve-docs: $(READY)
	$(BIN)/zensical serve

# The pages of docs/reference/ that are made from --help and the docstrings.
reference: $(READY)
	$(BIN)/python tools/reference.py

check-wheel check-git: check-%: $(READY)
	VENV=$(VENV) .ci/check-install $*

lock: $(READY)
	$(BIN)/uv pip compile --quiet pyproject.toml --extra dask --extra networks --group dev \
		--extra delta --extra postgres --extra s3 --extra sklearn --extra stats \
		--universal --python-version 3.11 --no-header --no-annotate -o requirements.lock
