PYTHON ?= python3
BIN := .venv/bin
export DO_NOT_TRACK := 1
export DAGSTER_DISABLE_TELEMETRY := 1

.PHONY: install adapters dev test test-spark test-trino lint bench soak

install: .venv/installed

# uv does the installing, as it is many times quicker than pip. It is told to download no Python of its own.
.venv/installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt uv
	$(BIN)/uv pip install --python $(BIN)/python --no-python-downloads --compile-bytecode \
		--constraint constraints.txt --editable '.[dev]'
	touch $@

dev: install
	$(BIN)/pipelines dev --open

# Optional: what the tests of the engine for any dbt adapter need. Spark also needs Java 17.
adapters: install
	$(BIN)/uv pip install --python $(BIN)/python --no-python-downloads --constraint constraints.txt --editable '.[test-adapters]'
	$(BIN)/python -m tests.support.servers.spark
	$(BIN)/python -m tests.support.servers.snowflake

test: install
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadgroup

# The whole contract suite on Spark, of which `make test` runs a part.
test-spark: adapters
	$(BIN)/pytest -m '' -k spark tests/contract tests/engines/adapter

# The contract suite on Trino, which micromamba installs.
test-trino: install
	$(BIN)/uv pip install --python $(BIN)/python --no-python-downloads --constraint constraints.txt --editable '.[test-trino]'
	$(BIN)/pytest -m on_request -k trino tests/contract tests/engines/adapter

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --explicit-package-bases dbt/adapters/rockset
	$(BIN)/lint-imports

bench: adapters
	$(BIN)/uv pip install --python $(BIN)/python --no-python-downloads --constraint constraints.txt --editable '.[bench]'
	$(BIN)/python -m benchmarks.freshness
	$(BIN)/python -m benchmarks.dbt_patches
	$(BIN)/python -m benchmarks.large_tables
	$(BIN)/python -m benchmarks.dataform_compile
	$(BIN)/python -m benchmarks.transfers
	$(BIN)/python -m benchmarks.windows
	$(BIN)/python -m benchmarks.branches
	$(BIN)/python -m benchmarks.graph_size
	$(BIN)/python -m benchmarks.spark

soak: install
	$(BIN)/python -m benchmarks.soak
