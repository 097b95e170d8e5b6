PYTHON ?= python3
BIN := .venv/bin
EXTENSION := python/railsim/_core.abi3.so
EXTENSION_SOURCES := Cargo.toml Cargo.lock $(shell find rust data notebooks -type f -not -path '*/.*')
SIZES := $(if $(FULL),--full)
MOE := --domain dgx-h100 --gpus 4096 --model deepseek-v3 --batch 16384
SHARED := --domain dgx-h100 --gpus 4096 --largest 256 --days 0.25
SLOW_TESTS := spec calibration charts cli explore papers reliability \
	test_docs.py test_notebooks.py test_notebook_inputs.py
export PYO3_PYTHON := $(CURDIR)/$(BIN)/python
export VIRTUAL_ENV := $(CURDIR)/.venv

.PHONY: run check test lint docs lab bench notebooks check-packages setup

run: setup
	@$(BIN)/railsim map
	@$(BIN)/railsim compare --domain dgx-gh200 --gpus 32768 --model gpt-1t
	@$(BIN)/railsim compare $(MOE)
	@$(BIN)/railsim compare $(MOE) --routing ecmp
	@$(BIN)/railsim compare $(MOE) --faults 0.01
	@$(BIN)/railsim tenants $(SHARED)
	@$(BIN)/railsim tenants $(SHARED) --deepep v1
	@$(BIN)/railsim reproduce

check: lint
	cargo test --quiet -p railsim-core
	$(BIN)/pytest -q -n auto --dist worksteal $(addprefix --ignore=tests/,$(SLOW_TESTS))

test: lint .venv/lab
	cargo test --quiet -p railsim-core
	$(BIN)/pytest -q -n auto --dist worksteal

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/python -m mypy.stubtest --mypy-config-file tests/stubtest.ini railsim._core
	$(BIN)/lint-imports
	cargo fmt --check
	cargo clippy --quiet --workspace --all-targets -- -D warnings

docs: setup
	$(BIN)/sphinx-build --quiet --fail-on-warning --conf-dir docs . site/html
	@echo "Open site/html/index.html"

lab: setup .venv/lab
	$(BIN)/jupyter lab --allow-root notebooks

bench: setup
	$(BIN)/python benchmarks/engine.py $(SIZES)
	$(BIN)/python benchmarks/scale.py $(SIZES)
	$(BIN)/python benchmarks/damage.py
	$(BIN)/python benchmarks/crowded.py $(SIZES)
	$(BIN)/python tests/crowding_gaps.py
	$(BIN)/python benchmarks/workloads.py
	$(BIN)/python benchmarks/traces.py
	$(BIN)/python benchmarks/training.py
	$(BIN)/python benchmarks/serving.py
	$(BIN)/python benchmarks/tenants.py
	$(BIN)/python benchmarks/advisor.py
	$(BIN)/python benchmarks/fleet.py
	$(BIN)/python benchmarks/surveys.py
	$(BIN)/python benchmarks/mixed.py
	$(BIN)/python benchmarks/synthesis.py
	$(BIN)/python benchmarks/graphs.py
	$(BIN)/python benchmarks/congestion.py

notebooks: setup
	$(BIN)/python notebooks/render.py

check-packages: setup
	tests/packaging/check.sh

# Many tests start Python afresh. Compiling here serves them even where PYTHONDONTWRITEBYTECODE is set.
setup: .venv/installed $(EXTENSION)
	@$(BIN)/python -m compileall -q python/railsim

.venv/installed: pyproject.toml Cargo.toml
	@echo "Making .venv and building the engine. The first time takes a few minutes."
	@$(PYTHON) -m venv .venv
	@$(BIN)/pip install --quiet "maturin>=1.9,<2"
	@PIP_QUIET=1 $(BIN)/maturin develop --quiet --release --extras dev
	@touch $@ $(EXTENSION)

$(EXTENSION): $(EXTENSION_SOURCES) | .venv/installed
	@$(BIN)/maturin develop --quiet --release --skip-install
	@touch $@

.venv/lab: .venv/installed
	$(BIN)/pip install --quiet "jupyterlab>=4.2"
	@touch $@
